#pragma once

#include <string>
#include <vector>

#include "core/arithmetic.hpp"
#include "tilewright/context.hpp"
#include "tilewright/tensor.hpp"

namespace tilewright {

// A kernel's reason for a refusal starts so where another device of its kind would serve.
inline constexpr std::string_view kDeviceLacks = "the device lacks ";

// What a device promises of floating-point numbers.
struct Arithmetic {
  bool has_float64 = true;
  bool rounds_to_nearest = true;
  bool has_exact_division = true;  // And square roots. Otherwise Vulkan's bounds hold for them.
};

// The devices of one kind, and their memory. Addresses are the device's own.
class Runtime {
 public:
  virtual ~Runtime() = default;

  // The model of each device.
  virtual const std::vector<std::string>& models() = 0;
  // Why there are none.
  virtual std::string absence() = 0;
  // Why a device cannot be used, if so. It keeps its number, which other libraries share.
  virtual std::string obstacle(int /*device*/) { return ""; }
  virtual Arithmetic arithmetic(int /*device*/) { return {}; }

  // Throws std::bad_alloc.
  virtual void* allocate(int device, int64_t bytes) = 0;
  virtual void release(int device, void* memory) noexcept = 0;

  // Both come after the context's earlier work, and have finished with the host's memory on return.
  virtual void upload(int device, const void* host, void* to, int64_t bytes, Context& context) = 0;
  virtual void download(int device, const void* from, void* host, int64_t bytes,
                        Context& context) = 0;

  virtual void synchronize(int device, Context& context) = 0;
  // Makes the future work of one stream follow the present work of another. The host does not wait.
  virtual void order_streams(int /*device*/, void* /*earlier*/, void* /*later*/) {}

  // For benchmarks: the time spent on all work so far, by the device's own clock, or else 0.
  virtual double busy_seconds(int /*device*/) { return 0; }
};

// For a GPU. Throws NotImplementedError, in the name of `op`, if there is no such device.
Runtime& runtime_for(std::string_view op, Device device);

}  // namespace tilewright
