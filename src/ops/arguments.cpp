#include "ops/arguments.hpp"

#include <cmath>

namespace tilewright {
namespace {

// Leaves room to turn any count or offset into bytes, and to add two such, in 64 bits.
constexpr double kMaxElements = 0x1p56;

}  // namespace

Refusal refuse_address(std::string_view op, std::string_view name, const TensorView& view) {
  return {Refusal::Kind::value,
          view.storage == nullptr
              ? concat(op, ": ", name, " has elements but no storage")
              : concat(op, ": ", name, " must start at a multiple of its element size, ",
                       alignment_of(view.dtype), " bytes")};
}

void Arguments::shape(std::string_view name, const Dims& sizes) const {
  double count = 1;
  for (const int64_t size : sizes) {
    if (size < 0) fail(name, " must have no negative size, got ", sizes);
    count *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (count > kMaxElements) fail(name, " must have at most 2^56 elements, got ", sizes);
}

void Arguments::input(std::string_view name, const TensorView& view) {
  const bool has_blocks = is_quantized(view.dtype);
  if (!is_known(view.dtype)) fail<TypeError>(name, " has ", view.dtype);
  if (has_blocks && quantized_ == Quantized::refused) {
    fail<TypeError>(name, " must not be quantised, got ", view.dtype);
  }
  if (has_blocks && view.rank() == 0) fail(name, " must have an axis of blocks, got none");
  if (view.strides.size() != view.rank()) {
    fail(name, " must have a stride for each size, got ", view.strides, " for ", view.sizes);
  }
  shape(name, view.sizes);
  double reach = std::abs(static_cast<double>(view.offset));
  for (int axis = 0; axis < view.rank(); ++axis) {
    const auto steps = static_cast<double>(std::max<int64_t>(view.sizes[axis] - 1, 1));
    reach += steps * std::abs(static_cast<double>(view.strides[axis]));
  }
  if (reach > kMaxElements) {
    fail(name, " must span at most 2^56 elements, got strides ", view.strides, " for ", view.sizes);
  }
  if (!device_) device_ = view.device;
  if (view.device != *device_) fail(name, " must be on ", *device_, ", got ", view.device);
}

void Arguments::output(std::string_view name, const TensorView& view, DType dtype,
                       const Dims& sizes) {
  input(name, view);
  this->dtype(name, view, dtype);
  this->sizes(name, view, sizes);
  if (view.read_only) fail(name, " must be writable, got a read-only tensor");
  if (may_overlap_itself(view)) {
    fail(name, " must not overlap itself, got strides ", view.strides, " for ", view.sizes);
  }
}

void Arguments::floating(std::string_view name, const TensorView& view) const {
  if (!is_floating(view.dtype)) fail<TypeError>(name, " must be floating-point, got ", view.dtype);
}

void Arguments::narrow_or_quantized(std::string_view name, const TensorView& view) const {
  if (is_quantized(view.dtype) || (is_floating(view.dtype) && view.dtype != DType::f64)) return;
  fail<TypeError>(name, " must be float32, float16, bfloat16 or quantised, got ", view.dtype);
}

void Arguments::index_dtype(std::string_view name, const TensorView& view) const {
  if (view.dtype != DType::i32 && view.dtype != DType::i64) {
    fail<TypeError>(name, " must be int32 or int64, got ", view.dtype);
  }
}

void Arguments::dtype(std::string_view name, const TensorView& view, DType expected) const {
  if (view.dtype != expected) fail<TypeError>(name, " must be ", expected, ", got ", view.dtype);
}

void Arguments::sizes(std::string_view name, const TensorView& view, const Dims& expected) const {
  if (view.sizes != expected) fail(name, " must have the shape ", expected, ", got ", view.sizes);
}

int Arguments::axis(int64_t dim, int rank) const {
  if (rank == 0) fail<IndexError>("x must have at least one dimension, got none");
  if (dim < -rank || dim >= rank)
    fail<IndexError>("dim must be ", -rank, " to ", rank - 1, ", got ", dim);
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

TensorView Arguments::broadcast(std::string_view name, const TensorView& view, const Dims& sizes) {
  input(name, view);
  if (!broadcasts_to(view.sizes, sizes)) {
    fail(name, " must broadcast to ", sizes, ", got ", view.sizes);
  }
  return broadcast_to(view, sizes);
}

}  // namespace tilewright
