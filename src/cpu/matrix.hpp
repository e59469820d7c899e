// The two-dimensional views that kernels work on.
#pragma once

#include <cstdlib>

#include "core/arithmetic.hpp"
#include "tilewright/dtype.hpp"

namespace tilewright::cpu {

// A window on a tensor, with strides in bytes.
struct Plane {
  std::byte* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

struct Extent {
  int64_t rows;
  int64_t columns;

  int64_t count() const { return rows * columns; }
  friend bool operator==(Extent, Extent) = default;
};

// A plane that knows its dtype. If that is quantised, the column stride is from block to block.
struct Matrix : Plane {
  DType dtype = DType::f32;

  Matrix transposed() const { return {{data, column_stride, row_stride}, dtype}; }
  bool lies_by_rows() const { return std::abs(column_stride) <= std::abs(row_stride); }
  bool has_dense_rows() const { return column_stride == size_of(dtype); }

  // The part from this row and this column on. Columns count values, not blocks.
  Matrix from(int64_t row, int64_t column = 0) const {
    if (is_quantized(dtype)) column /= values_in(dtype);
    return {{data + row * row_stride + column * column_stride, row_stride, column_stride}, dtype};
  }
};

// Rows of floats in scratch memory, padded to whole vectors. The stride counts floats.
struct FloatRows {
  float* data;
  int64_t stride;

  [[gnu::always_inline]] float* operator[](int64_t row) const { return data + row * stride; }
  [[gnu::always_inline]] FloatRows from(int64_t row, int64_t column = 0) const {
    return {(*this)[row] + column, stride};
  }
};

}  // namespace tilewright::cpu
