#include "core/view.hpp"

#include <cstdlib>
#include <utility>

#include "core/text.hpp"

namespace tilewright {

namespace {

// Whether two views take turns in memory, as different columns of one matrix do. b's lowest byte
// is `distance` after a's.
bool are_interleaved(const TensorView& a, const TensorView& b, int64_t distance) {
  // How wide a view is once addresses are taken modulo the period.
  const auto width_of = [](const TensorView& view, int64_t period) {
    int64_t width = size_of(view.dtype);
    for (int axis = 0; axis < view.rank(); ++axis) {
      const int64_t stride = std::abs(view.strides[axis]) * size_of(view.dtype);
      if (stride % period != 0) width += (view.sizes[axis] - 1) * stride;
    }
    return width;
  };
  return std::ranges::any_of(a.strides, [&](int64_t stride) {
    const int64_t period = std::abs(stride) * size_of(a.dtype);
    if (period == 0) return false;
    const int64_t shift = (distance % period + period) % period;
    return width_of(a, period) <= shift && shift + width_of(b, period) <= period;
  });
}

}  // namespace

Dims contiguous_strides(const Dims& sizes) {
  Dims strides = sizes;
  int64_t stride = 1;
  for (int axis = sizes.size() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(sizes[axis], 1), &stride)) {
      fail<ValueError>("view", "the shape ", sizes, " has too many elements");
    }
  }
  return strides;
}

TensorView view(void* data, DType dtype, const Dims& sizes, const Dims& strides) {
  return {data, 0, dtype, Device{}, sizes, strides, false};
}

TensorView view(const void* data, DType dtype, const Dims& sizes, const Dims& strides) {
  return {const_cast<void*>(data), 0, dtype, Device{}, sizes, strides, true};
}

int64_t element_count(const Dims& sizes) {
  int64_t count = 1;
  for (const int64_t size : sizes) count *= size;
  return count;
}

Dims drop_last(const Dims& dims, int count) {
  return {dims.begin(), dims.begin() + std::max(dims.size() - count, 0)};
}

Dims append(Dims dims, std::initializer_list<int64_t> more) {
  for (const int64_t value : more) dims.push_back(value);
  return dims;
}

Dims unravel(int64_t index, const Dims& sizes) {
  Dims coordinates = sizes;
  for (int axis = sizes.size() - 1; axis >= 0; --axis) {
    coordinates[axis] = index % sizes[axis];
    index /= sizes[axis];
  }
  return coordinates;
}

std::byte* address_of(const TensorView& view, const Dims& coordinates) {
  int64_t offset = 0;
  for (int axis = 0; axis < coordinates.size(); ++axis) {
    offset += coordinates[axis] * view.strides[axis];
  }
  return view.storage == nullptr ? nullptr : data_of(view) + offset * size_of(view.dtype);
}

std::optional<Dims> broadcast_shapes(const Dims& a, const Dims& b) {
  const Dims& shorter = a.size() < b.size() ? a : b;
  Dims result = a.size() < b.size() ? b : a;
  const int added = result.size() - shorter.size();
  for (int axis = 0; axis < shorter.size(); ++axis) {
    int64_t& size = result[axis + added];
    if (size == 1) size = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != size) return std::nullopt;
  }
  return result;
}

bool broadcasts_to(const Dims& from, const Dims& to) { return broadcast_shapes(from, to) == to; }

TensorView broadcast_to(const TensorView& view, const Dims& sizes) {
  TensorView result = view;
  result.sizes = result.strides = sizes;
  const int added = sizes.size() - view.rank();
  for (int axis = 0; axis < sizes.size(); ++axis) {
    const bool repeated = axis < added || view.sizes[axis - added] == 1;
    result.strides[axis] = repeated ? 0 : view.strides[axis - added];
  }
  return result;
}

TensorView without_repeats(TensorView view) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.strides[axis] == 0) view.sizes[axis] = std::min<int64_t>(view.sizes[axis], 1);
  }
  return view;
}

TensorView unsqueeze(const TensorView& view, int axis) {
  TensorView result = view;
  result.sizes.push_back(1);
  result.strides.push_back(0);
  for (int moved = view.rank(); moved > axis; --moved) result = transpose(result, moved, moved - 1);
  return result;
}

TensorView transpose(TensorView view, int a, int b) {
  std::swap(view.sizes[a], view.sizes[b]);
  std::swap(view.strides[a], view.strides[b]);
  return view;
}

TensorView slice(TensorView view, int axis, int64_t start, int64_t count, int64_t step) {
  if (count > 0 && element_count(view.sizes) > 0) view.offset += start * view.strides[axis];
  view.sizes[axis] = count;
  if (count > 1) view.strides[axis] *= step;
  return view;
}

TensorView select(TensorView view, int axis, int64_t entry) {
  view = slice(view, axis, entry, 1);
  for (; axis + 1 < view.rank(); ++axis) view = transpose(view, axis, axis + 1);
  view.sizes = drop_last(view.sizes, 1);
  view.strides = drop_last(view.strides, 1);
  return view;
}

Dims axes_by_stride(const TensorView& view) {
  Dims axes;
  for (int axis = 0; axis < view.rank(); ++axis) {
    axes.push_back(axis);
    const auto magnitude = [&](int at) {
      return std::abs(view.strides[static_cast<int>(axes[at])]);
    };
    for (int at = axis; at > 0 && magnitude(at - 1) < magnitude(at); --at) {
      std::swap(axes[at - 1], axes[at]);
    }
  }
  return axes;
}

Range extent_of(const TensorView& view) {
  Range extent{0, 1};
  for (int axis = 0; axis < view.rank(); ++axis) {
    const int64_t reach = (view.sizes[axis] - 1) * view.strides[axis];
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

bool may_overlap(const TensorView& a, const TensorView& b) {
  if (a.device != b.device || element_count(a.sizes) == 0 || element_count(b.sizes) == 0) {
    return false;
  }
  const auto bytes_of = [](const TensorView& view) {
    const auto base = reinterpret_cast<std::intptr_t>(view.storage);
    const Range extent = extent_of(view);
    return Range{base + (view.offset + extent.begin) * size_of(view.dtype),
                 base + (view.offset + extent.end) * size_of(view.dtype)};
  };
  const Range first = bytes_of(a);
  const Range second = bytes_of(b);
  return !intersect(first, second).empty() && !are_interleaved(a, b, second.begin - first.begin);
}

bool may_overlap_itself(const TensorView& view) {
  if (element_count(view.sizes) == 0) return false;
  const Dims axes = axes_by_stride(view);
  int64_t covered = 1;
  for (int at = view.rank() - 1; at >= 0; --at) {
    const int axis = static_cast<int>(axes[at]);
    const int64_t stride = std::abs(view.strides[axis]);
    if (view.sizes[axis] > 1 && stride < covered) return true;
    covered += (view.sizes[axis] - 1) * stride;
  }
  return false;
}

bool same_elements(const TensorView& a, const TensorView& b) {
  if (a.sizes != b.sizes || size_of(a.dtype) != size_of(b.dtype) || data_of(a) != data_of(b)) {
    return false;
  }
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.sizes[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace tilewright
