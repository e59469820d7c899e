// Estimates of how long a dispatch takes. Drivers reset a device whose submission runs too long:
// amdgpu and Windows after two seconds.
//
// The unit is a multiply-add of a group that shares its compute unit with one other, taken as
// 0.2 ns. That is a thirteenth of what 64 lanes do at 1 GHz. The host cannot see indices, lengths
// or offsets, so every estimate is for the worst that they could be.
#pragma once

#include <bit>

#include "gpu/queue.hpp"

namespace tilewright::vulkan {

inline constexpr int kGroupSize = 64;  // As in the shaders.

inline constexpr int64_t kSubmissionWork = int64_t{1} << 30;  // About 0.2 s.
inline constexpr int64_t kStreamedByte = 4;
inline constexpr int64_t kScatteredAccess = 64 * kStreamedByte;
inline constexpr int64_t kAwaitedAccess = 1024;  // One whose address the last one gave.
inline constexpr int64_t kContendedAtomic = 32;  // Atomics at one address take turns.

// How much of a device's time a submission may take.
struct Pace {
  int64_t width = 1;  // The groups that run side by side.
  int64_t budget = kSubmissionWork;
};

struct Work {
  int64_t per_group;
  int64_t longest = 0;  // What a single invocation may add.

  int64_t of(int64_t groups, const Pace& pace) const {
    return ceil_div(groups, pace.width) * per_group + longest;
  }
  // At least one wave, so that there is progress.
  int64_t groups_within(int64_t budget, const Pace& pace) const {
    return std::max<int64_t>((budget - longest) / per_group, 1) * pace.width;
  }
};

// An invocation makes so many accesses to cache lines of its own.
inline Work scattered_work(int64_t accesses) { return {kGroupSize * accesses * kScatteredAccess}; }

inline Work atomic_work(const Pace& pace) {
  return {scattered_work(3).per_group + kGroupSize * kContendedAtomic * pace.width};
}

// An invocation takes four elements through each step. Most cards are slow in float64.
inline Work program_work(const gpu::ElementwiseJob& job) {
  const int64_t per_step = job.needs_float64 != 0 ? 1024 : 64;
  return {4 * kGroupSize * per_step * job.step_count};
}

inline Work scatter_work(const gpu::ScatterJob& job, const Pace& pace) {
  using Pass = gpu::ScatterJob::Pass;
  if (job.pass == Pass::clear || job.pass == Pass::link) return atomic_work(pace);
  const auto merges =
      static_cast<int64_t>(std::bit_width(static_cast<std::uint64_t>(job.longest_list)));
  const int64_t accesses = job.pass == Pass::sort ? 2 * merges : 4;
  return {scattered_work(accesses).per_group, job.longest_list * accesses * kAwaitedAccess};
}

// Sorting the longest list takes half of a submission, and sorting the most updates takes one.
inline gpu::ScatterLimits scatter_limits_at(const Pace& pace) {
  constexpr int64_t kSortAccesses = 32;
  return {pace.budget / (2 * kSortAccesses * kAwaitedAccess),
          pace.budget / (kSortAccesses * kScatteredAccess) * pace.width};
}

// For each column of K and V there is a load, and a product for each query. The softmax is like 32
// more columns.
inline int64_t work_per_key(const gpu::AttentionJob& job) {
  return (job.tile + sizeof(float) * kStreamedByte) * (job.d + job.dv + 32);
}

inline Work attention_work(gpu::AttentionKernel kernel, const gpu::AttentionJob& job) {
  const bool has_keys =
      kernel == gpu::AttentionKernel::prefill || kernel == gpu::AttentionKernel::decode;
  const int64_t rows = has_keys ? ceil_div(job.reach(), job.splits) : job.parts * job.tile;
  // The first group checks all offsets.
  const int64_t offsets = job.q_offsets.data != 0 ? job.entries / kGroupSize : 0;
  return {(rows + kGroupSize) * work_per_key(job), offsets * kAwaitedAccess};
}

}  // namespace tilewright::vulkan
