// Element access for the reference, which shares no index arithmetic with the kernels.
#pragma once

#include <cmath>
#include <unordered_map>

#include "core/element.hpp"
#include "tilewright/tensor.hpp"

namespace tilewright::reference {

// Holds every float64 and every int64 exactly.
using Number = long double;

// A tensor on a GPU is read and written through a copy on the host, found here by its storage.
inline thread_local std::unordered_map<const void*, void*> host_copies;

// Coordinates are matched with the last axes, and an axis of size 1 repeats.
inline std::byte* locate(const TensorView& view, const Dims& at) {
  std::int64_t offset = view.offset;
  for (int back = 1; back <= std::min(view.rank(), at.size()); ++back) {
    const int axis = view.rank() - back;
    if (view.sizes[axis] != 1) offset += at[at.size() - back] * view.strides[axis];
  }
  void* storage = view.device == Device{} ? view.storage : host_copies.at(view.storage);
  return static_cast<std::byte*>(storage) + offset * size_of(view.dtype);
}

template <class Result = double>
Result get(const TensorView& view, const Dims& at) {
  return read_number<Result>(locate(view, at), view.dtype);
}

// The nearest 16-bit float, ties to even, found by arithmetic rather than from the bits.
template <class Half>
Half nearest_half(Number value) {
  constexpr bool kIsFloat16 = std::is_same_v<Half, Float16>;
  if (value == 0 || !std::isfinite(value)) return Half(static_cast<float>(value));
  const int exponent = std::max(std::ilogb(value), kIsFloat16 ? -14 : -126);
  const Number step = std::ldexp(1.0L, exponent - (kIsFloat16 ? 10 : 7));
  return Half(static_cast<float>(std::nearbyint(value / step) * step));
}

// Rounds to a floating-point dtype; truncates and wraps to an integer one.
inline void put(const TensorView& view, const Dims& at, Number value) {
  visit_dtype(view.dtype, [&]<class T>() {
    if constexpr (kIsHalf<T>) {
      write_as(locate(view, at), nearest_half<T>(value));
    } else if constexpr (std::is_same_v<T, Bool>) {
      write_as(locate(view, at), value != 0);
    } else if constexpr (std::is_integral_v<T>) {
      const bool fits = value >= -0x1p63L && value < 0x1p63L;
      write_as(locate(view, at),
               static_cast<T>(static_cast<std::int64_t>(fits ? value : -0x1p63L)));
    } else {
      write_as(locate(view, at), static_cast<T>(value));
    }
  });
}

// Calls visit(coordinates) on every element in row-major order.
template <class Visitor>
void for_each_element(const Dims& sizes, Visitor visit) {
  if (std::ranges::count(sizes, 0) > 0) return;
  Dims at = sizes;
  std::ranges::fill(at, 0);
  while (true) {
    visit(at);
    int axis = at.size() - 1;
    for (; axis >= 0 && ++at[axis] == sizes[axis]; --axis) at[axis] = 0;
    if (axis < 0) return;
  }
}

}  // namespace tilewright::reference
