// All that the rest of the back end knows of Vulkan. Its own headers are slow to compile, so they
// stay behind this one.
#pragma once

#include <mutex>
#include <span>
#include <string_view>

#include "gpu/jobs.hpp"
#include "ops/runtime.hpp"
#include "vulkan/work.hpp"

namespace tilewright::vulkan {

struct Abilities {
  Arithmetic arithmetic;
  // Of float16 cooperative matrices with float32 sums, or 0 if there are none.
  int matrix_side = 0;
  bool has_float_atomics = false;  // For sums of float32.
  bool is_software = false;
  int64_t shared_bytes = 0;
  Pace pace;
};

struct Dispatch {
  std::string_view shader;
  std::vector<std::uint32_t> constants;  // By their constant_id.
  int64_t groups;
  Work work;
};

// One device. Work is recorded, and submitted together when its results are needed or it fills
// the budget of a submission.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual gpu::Address fault_address() const = 0;
  virtual void raise_fault() = 0;

  // Memory may be released while recorded work still uses it.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release(void* memory) noexcept = 0;

  // Both run after all earlier work. The first takes a multiple of 4 bytes, up to 64 KiB.
  virtual void record_write(void* to, const void* data, int64_t bytes) = 0;
  virtual void record(const Dispatch& dispatch, std::span<const std::byte> job) = 0;

  // These wait.
  virtual void finish() = 0;
  virtual void transfer(void* host, void* memory, int64_t bytes, bool is_upload) = 0;
  virtual double busy_seconds() = 0;

  virtual int64_t submissions() const = 0;

  std::recursive_mutex mutex;  // Held around every call.
};

const Abilities& abilities_of(int device);

// Opened on first use. It throws in a process that was forked after the devices were listed.
Gpu& gpu_at(int device);

Runtime& runtime();

}  // namespace tilewright::vulkan
