#include "core/loop_nest.hpp"

namespace tilewright {
namespace {

// The stride, in elements, of a view that is broadcast to `rank` axes.
int64_t broadcast_stride(const TensorView& view, int axis, int rank) {
  axis -= rank - view.rank();
  return axis < 0 || view.sizes[axis] == 1 ? 0 : view.strides[axis];
}

}  // namespace

LoopNest::LoopNest(const Dims& shape, std::span<const TensorView* const> views)
    : operands(static_cast<int>(views.size())) {
  for (int i = 0; i < operands; ++i) starts[i] = views[i]->offset * size_of(views[i]->dtype);
  const Dims order = axes_by_stride(*views[0]);
  for (int at = shape.size() - 1; at >= 0; --at) {
    const auto axis = static_cast<int>(order[at]);
    if (shape[axis] == 1) continue;
    const bool is_backwards = views[0]->strides[axis] < 0;
    bool merges = rank > 0;
    for (int i = 0; i < operands; ++i) {
      int64_t stride = broadcast_stride(*views[i], axis, shape.size()) * size_of(views[i]->dtype);
      if (is_backwards) {
        starts[i] += stride * (shape[axis] - 1);
        stride = -stride;
      }
      strides[i][rank] = stride;
      merges = merges && stride == strides[i][rank - 1] * sizes[rank - 1];
    }
    if (merges) {
      sizes[rank - 1] *= shape[axis];
    } else {
      sizes[rank++] = shape[axis];
    }
  }
  for (; rank < 2; ++rank) {
    sizes[rank] = 1;
    for (int i = 0; i < operands; ++i) strides[i][rank] = rank == 0 ? size_of(views[i]->dtype) : 0;
  }
}

Dims strides_like(const Dims& shape, std::span<const TensorView* const> views) {
  for (const TensorView* view : views) {
    bool spans = view->sizes == shape;
    for (int axis = 0; spans && axis < shape.size(); ++axis) {
      spans = shape[axis] == 1 || view->strides[axis] != 0;
    }
    if (!spans) continue;
    const Dims order = axes_by_stride(*view);
    Dims strides = shape;
    int64_t stride = 1;
    for (int at = shape.size() - 1; at >= 0; --at) {
      strides[static_cast<int>(order[at])] = stride;
      stride *= std::max<int64_t>(shape[static_cast<int>(order[at])], 1);
    }
    return strides;
  }
  return contiguous_strides(shape);
}

}  // namespace tilewright
