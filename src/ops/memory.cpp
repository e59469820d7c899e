#include "tilewright/memory.hpp"

#include "core/workspace.hpp"
#include "ops/arguments.hpp"
#include "ops/runtime.hpp"
#include "tilewright/copy.hpp"

namespace tilewright {
namespace {

int64_t bytes_in(const TensorView& view) { return element_count(view.sizes) * size_of(view.dtype); }

bool is_dense(const TensorView& view) {
  TensorView dense = view;
  dense.strides = contiguous_strides(view.sizes);
  return same_elements(view, dense);
}

Tensor dense_copy(const TensorView& x, Context& context) {
  Tensor result(x.dtype, x.sizes, x.device);
  copy(x, result, context);
  return result;
}

}  // namespace

Tensor::Tensor(DType dtype, const Dims& sizes, Device device)
    : view_{nullptr, 0, dtype, device, sizes, contiguous_strides(sizes)} {
  Arguments("empty").shape("the tensor", sizes);
  const int64_t bytes = std::max<int64_t>(bytes_in(view_), 1);
  if (device == Device{}) {
    const auto buffer = std::make_shared<HostBuffer>(bytes);
    memory_ = {buffer, buffer->data()};
  } else {
    Runtime& runtime = runtime_for("empty", device);
    memory_ = {runtime.allocate(device.index, bytes),
               [&runtime, device](void* memory) { runtime.release(device.index, memory); }};
  }
  view_.storage = memory_.get();
}

Tensor to(const TensorView& x, Device device, Context& context) {
  Arguments("to", Quantized::allowed).input("x", x);
  if (bytes_in(x) > 0 && !is_addressable(x)) refuse_address("to", "x", x).raise();
  if (x.device == device) return dense_copy(x, context);
  if (!is_dense(x)) return to(dense_copy(x, context), device, context);
  if (x.device != Device{} && device != Device{})
    return to(to(x, Device{}, context), device, context);

  Tensor result(x.dtype, x.sizes, device);
  const int64_t bytes = bytes_in(x);
  if (bytes == 0) return result;
  if (x.device == Device{}) {
    runtime_for("to", device).upload(device.index, data_of(x), data_of(result), bytes, context);
  } else {
    runtime_for("to", x.device)
        .download(x.device.index, data_of(x), data_of(result), bytes, context);
    synchronize(x.device, context);
  }
  return result;
}

void synchronize(Device device, Context& context) {
  if (device != Device{}) runtime_for("synchronize", device).synchronize(device.index, context);
}

}  // namespace tilewright
