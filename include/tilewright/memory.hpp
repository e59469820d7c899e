#pragma once

#include <memory>

#include "tilewright/context.hpp"
#include "tilewright/tensor.hpp"

namespace tilewright {

/// A dense, row-major tensor that owns its memory, which starts uninitialised. Copies share it.
class Tensor {
 public:
  Tensor(DType dtype, const Dims& sizes, Device device = {});

  const TensorView& view() const { return view_; }
  operator const TensorView&() const { return view_; }

 private:
  std::shared_ptr<void> memory_;
  TensorView view_;
};

/// A copy of x on a device. It waits for the work on x's device, as synchronize does.
Tensor to(const TensorView& x, Device device, Context& context = default_context());

/// Waits for the context's work on a device. If a kernel met a bad index, length or page, this
/// throws the IndexError or ValueError; so does the next op to start after the kernel has ended.
void synchronize(Device device, Context& context = default_context());

}  // namespace tilewright
