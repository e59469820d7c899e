// Questions about views, and new views of old ones. None touches the elements.
#pragma once

#include <cstddef>
#include <optional>

#include "core/arithmetic.hpp"
#include "tilewright/tensor.hpp"

namespace tilewright {

int64_t element_count(const Dims& sizes);

// The values along the last axis, which for a quantised dtype are more than its elements.
inline int64_t row_length(const TensorView& view) {
  return view.sizes[view.rank() - 1] * values_in(view.dtype);
}

// The address of a view's first element, or null if it has no storage.
inline std::byte* data_of(const TensorView& view) {
  if (view.storage == nullptr) return nullptr;
  return static_cast<std::byte*>(view.storage) + view.offset * size_of(view.dtype);
}

// All but the last `count` entries.
Dims drop_last(const Dims& dims, int count);
Dims append(Dims dims, std::initializer_list<int64_t> more);

// The coordinates of the index-th element in row-major order.
Dims unravel(int64_t index, const Dims& sizes);

// The address of the element whose leading coordinates are given, the others being zero.
std::byte* address_of(const TensorView& view, const Dims& coordinates);

// NumPy's broadcasting. Empty where the shapes do not agree.
std::optional<Dims> broadcast_shapes(const Dims& a, const Dims& b);
bool broadcasts_to(const Dims& from, const Dims& to);
TensorView broadcast_to(const TensorView& view, const Dims& sizes);
// Undoes that: an axis with a stride of zero keeps one entry at most.
TensorView without_repeats(TensorView view);

// Inserts an axis of size 1.
TensorView unsqueeze(const TensorView& view, int axis);
TensorView transpose(TensorView view, int a, int b);
// Keeps `count` entries of an axis, from `start`, `step` apart.
TensorView slice(TensorView view, int axis, int64_t start, int64_t count, int64_t step = 1);

// Keeps one entry of an axis, and drops the axis.
TensorView select(TensorView view, int axis, int64_t entry);

// The axes from the largest stride to the smallest, ties in their own order.
Dims axes_by_stride(const TensorView& view);

// The offsets, from the first element, between which all of a non-empty view's elements lie.
Range extent_of(const TensorView& view);

// These two are conservative: false is certain, true is not.
bool may_overlap(const TensorView& a, const TensorView& b);
bool may_overlap_itself(const TensorView& view);

// Whether equal coordinates name the same bytes in both views.
bool same_elements(const TensorView& a, const TensorView& b);

}  // namespace tilewright
