// From an item's number to its addresses.
#pragma once

#include "cuda/tile/elements.cuh"

namespace tilewright::cuda {

TW_DEVICE uint32_t divide(uint32_t number, gpu::Divisor divisor) {
  return (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
}

// The coordinates of an item, found once for all operands.
template <class Index, int Rank>
class Coordinates {
 public:
  TW_DEVICE Coordinates(const gpu::Walk& walk, int64_t item) {
    auto rest = static_cast<Index>(item);
    TW_UNROLL
    for (int axis = 0; axis + 1 < Rank; ++axis) {
      const auto size = static_cast<Index>(walk.sizes[axis]);
      const Index outer = sizeof(Index) == 4 ? divide(rest, walk.divisors[axis])
                          : size == 1        ? rest
                                             : rest / size;
      values_[axis] = rest - outer * size;
      rest = outer;
    }
    values_[Rank - 1] = rest;
  }

  TW_DEVICE int64_t operator[](int axis) const { return static_cast<int64_t>(values_[axis]); }

  // An item spans `step` elements along the first `axes` axes.
  TW_DEVICE Address of(const gpu::Strided& operand, int step = 1, int axes = 1) const {
    Address address = operand.data;
    TW_UNROLL
    for (int axis = 0; axis < Rank; ++axis) {
      address += (*this)[axis] * operand.strides[axis] * (axis < axes ? step : 1);
    }
    return address;
  }

 private:
  Index values_[Rank];
};

using AnyCoordinates = Coordinates<uint64_t, kMaxRank>;

// Calls visit.template operator()<Coordinates>() with the cheapest that serve a walk.
template <class Visitor>
void visit_coordinates(const gpu::Walk& walk, Visitor visit) {
  if (walk.is_wide != 0 || walk.rank > 4) return visit.template operator()<AnyCoordinates>();
  if (walk.rank > 2) return visit.template operator()<Coordinates<uint32_t, 4>>();
  visit.template operator()<Coordinates<uint32_t, 2>>();
}

// Shares `count` items among the grid's threads, or its teams of `team` threads.
template <class Visitor>
TW_DEVICE void for_each_item(int64_t count, Visitor visit, uint32_t team = 1) {
  const int64_t teams = blockDim.x / team;
  for (int64_t item = blockIdx.x * teams + threadIdx.x / team; item < count;
       item += gridDim.x * teams) {
    visit(item);
  }
}

}  // namespace tilewright::cuda
