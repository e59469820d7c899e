#include "cpu/indexing/boxes.hpp"

#include <cstdlib>

namespace tilewright::cpu {
namespace {

// The first step of every lane, in the order of Place.
std::array<TensorView, 3> lanes_of(const IndexedAccess& access) {
  std::array lanes{access.values, access.index, access.table};
  for (TensorView& view : lanes) {
    view.sizes = access.index.sizes;
    view.sizes[access.dim] = 1;
  }
  return lanes;
}

// A box's lanes reach about half an L2 cache of the table, but take whole cache lines of it.
int64_t lanes_per_box(const IndexedAccess& access, bool is_widened, int workers) {
  constexpr int64_t kCacheShare = 384 << 10;
  constexpr int64_t kLongestRow = 16384;
  const int64_t entry_size = size_of(is_widened ? DType::f32 : access.table.dtype);
  const int64_t lanes = element_count(access.index.sizes) / access.index.sizes[access.dim];
  const int64_t even_share = workers == 1 ? lanes : ceil_div(lanes, int64_t{2} * workers);
  if (is_row_index(access) && !is_widened) {
    // Threads take different rows of lanes if they can, rather than neighbouring steps of each.
    const int64_t row = std::min(lanes, std::abs(access.values.strides[access.dim]));
    if (row <= kLongestRow) return std::clamp(even_share, row, kLongestRow);
    return round_up(ceil_div(row, round_up(ceil_div(row, kLongestRow), workers)), kCacheLine);
  }
  const bool lanes_share_lines = std::abs(access.table.strides[access.dim]) != 1;
  const int64_t lines = is_row_index(access) ? 8 : 1;
  const int64_t least = lanes_share_lines ? lines * kCacheLine / size_of(access.table.dtype) : 1;
  const int64_t fitting =
      kCacheShare / (std::max<int64_t>(access.table.sizes[access.dim], 1) * entry_size);
  return round_up(std::max<int64_t>(std::min(fitting, even_share), 1), least);
}

}  // namespace

bool is_row_index(const IndexedAccess& access) {
  for (int axis = 0; axis < access.index.rank(); ++axis) {
    if (axis != access.dim && access.index.sizes[axis] >= 4 && access.values.strides[axis] == 1) {
      return access.index.strides[axis] == 0;
    }
  }
  return false;
}

std::array<Loop, 3> Box::loops(int64_t least) const {
  std::array loops{rows, steps, columns};
  if (steps.spacing() < columns.spacing() || columns.count == 1) std::swap(loops[1], loops[2]);
  if (loops[2].count < least) {
    if (loops[0].count > std::max(loops[1].count, loops[2].count) && loops[1].count < least) {
      std::swap(loops[0], loops[2]);
    } else if (loops[1].count > loops[2].count) {
      std::swap(loops[1], loops[2]);
    }
  }
  return loops;
}

Boxes::Boxes(const IndexedAccess& access, bool is_widened, int workers)
    : access_(access),
      lanes_(lanes_of(access)),
      pointers_{&lanes_[0], &lanes_[1], &lanes_[2]},
      tiling_(lanes_[0].sizes, pointers_, lanes_per_box(access, is_widened, workers)) {}

Box Boxes::operator[](int64_t number) const {
  const auto along_dim = [&](const TensorView& view) {
    // The stride of a single entry may be anything, and a loop steps once past its end.
    const int64_t stride = view.sizes[access_.dim] > 1 ? view.strides[access_.dim] : 1;
    return stride * size_of(view.dtype);
  };
  Box box{};
  tiling_.walk({number, number + 1}, [&](const Plane* planes, Extent extent) {
    box = {
        {planes[0].data, planes[1].data, planes[2].data},
        {extent.rows, planes[0].row_stride, planes[1].row_stride, planes[2].row_stride},
        {extent.columns, planes[0].column_stride, planes[1].column_stride, planes[2].column_stride},
        {access_.index.sizes[access_.dim], along_dim(access_.values), along_dim(access_.index), 0},
        along_dim(access_.table)};
  });
  return box;
}

double nanoseconds_for(const IndexedAccess& access) {
  const double each =
      is_row_index(access) ? 0.04 * static_cast<double>(size_of(access.values.dtype)) : 1;
  return each * static_cast<double>(element_count(access.index.sizes));
}

}  // namespace tilewright::cpu
