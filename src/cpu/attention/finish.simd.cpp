// From softmax states to results.

#include <cmath>

#include "core/view.hpp"
#include "core/workspace.hpp"
#include "cpu/attention/kernels.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/threads/parallel.hpp"
#include "cpu/tile/rows.hpp"
#include "tilewright/attention.hpp"

TW_TARGET_BEGIN
namespace {

// One query's state, as in SoftmaxStates.
struct Softmax {
  float max;
  float sum;
  float* values;
  int64_t dv;

  // Takes in the state of other keys. A sink is a state with no values.
  TW_INLINE void absorb(float other_max, float other_sum, const float* other_values) {
    const float new_max = std::max(max, other_max);
    const F32 own = exp_nonpositive(splat(max - new_max));
    const F32 other = exp_nonpositive(splat(other_max - new_max));
    max = new_max;
    sum = sum * own[0] + other_sum * other[0];
    for (int64_t at = 0; at < dv; at += kLanes) {
      const F32 kept = load(values + at) * own;
      store(values + at, other_values ? fma(load(other_values + at), other, kept) : kept);
    }
  }

  // A sum of zero means that no key was visible.
  TW_INLINE void write(std::byte* out, int64_t column_stride, DType dtype, std::byte* lse) const {
    store_row(values, sum == 0 ? 0 : 1 / sum, dv, out, column_stride, dtype);
    if (lse != nullptr) write_as(lse, sum == 0 ? -kInfinity : max + std::log(sum));
  }
};

void merge_row(const MergeProblem& problem, const Dims& at) {
  const int last = at.size();
  const int64_t dv = problem.out.sizes[last];
  const DType dtype = problem.out.dtype;
  float values[kMaxHeadSize];
  float part_values[kMaxHeadSize];
  std::fill_n(values, round_up(dv, kLanes), 0.0F);
  Softmax merged{kLowestFloat, 0, values, dv};
  for (std::size_t part = 0; part < problem.outs.size(); ++part) {
    const auto lse = read_as<float>(address_of(problem.lses[part], at));
    if (lse == -kInfinity) continue;  // No key was visible, so the values do not count.
    const TensorView& out = problem.outs[part];
    const int64_t offset = 0;
    const int64_t stride = out.strides[last] * size_of(dtype);
    if (dv > 0) load_rows({address_of(out, at), &offset, 1, dv, stride, dtype}, part_values, 0);
    merged.absorb(lse, 1, part_values);
  }
  merged.write(address_of(problem.out, at), problem.out.strides[last] * size_of(dtype), dtype,
               address_of(problem.lse, at));
}

}  // namespace

bool all_finite(SoftmaxStates states, int64_t count, int64_t dv) {
  I32 found{};
  for (int64_t query = 0; query < count; ++query) {
    for (int64_t at = 0; at < dv; at += kLanes) {
      found |= (load_bits<U32>(states.values(query) + at) & 0x7f800000U) == 0x7f800000U;
    }
  }
  return !any(found);
}

void finish_queries(const Sequence& sequence, const Block& block, SoftmaxStates states,
                    int64_t splits, int64_t split_stride) {
  constexpr int64_t kListed = 64;
  Query queries[kListed];
  const Operand& out = sequence.out;
  int64_t index = 0;
  for (int64_t kv_head = block.kv_heads.begin; kv_head < block.kv_heads.end; ++kv_head) {
    for (int64_t first = block.queries.begin; first < block.queries.end; first += kListed) {
      const Range numbers = intersect(block.queries, {first, first + kListed});
      sequence.list_queries(kv_head, numbers, queries);
      for (const Query query : std::span(queries, numbers.size())) {
        Softmax softmax{states.max(index), states.sum(index), states.values(index),
                        sequence.problem.dv};
        for (int64_t split = 1; split < splits; ++split) {
          const int64_t other = index + split * split_stride;
          softmax.absorb(states.max(other), states.sum(other), states.values(other));
        }
        if (sequence.sinks) softmax.absorb(sequence.sinks.number(query), 1, nullptr);
        softmax.write(out.row(query), out.column_stride, out.dtype,
                      sequence.lse ? sequence.lse.row(query) : nullptr);
        ++index;
      }
    }
  }
}

void merge_attention(const MergeProblem& problem, Context& context) {
  const Dims& rows = problem.lse.sizes;
  const int64_t count = element_count(rows);
  const double nanoseconds = 60.0 * static_cast<double>(count * std::ssize(problem.outs));
  run_ranges(context, workers_for(context, nanoseconds), count, 1, 4, [&](Range some, int) {
    for (int64_t row = some.begin; row < some.end; ++row) merge_row(problem, unravel(row, rows));
  });
}

TW_TARGET_END
