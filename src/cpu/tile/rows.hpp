// Moves rows between tensors of any dtype and layout and float32 tiles.
#pragma once

#include <algorithm>

#include "cpu/matrix.hpp"
#include "cpu/simd/simd.hpp"

TW_TARGET_BEGIN

// Rows of a tensor, which need not be evenly spaced. Offsets and the stride count bytes.
struct Rows {
  const std::byte* base;
  const int64_t* offsets;
  int64_t count;
  int64_t columns;
  int64_t column_stride;
  DType dtype;  // Floating-point, boolean or quantised; the stride is then from block to block.
  // Whether a finite float64 stays finite: a bias of -1e308 must not turn into a mask.
  bool saturates = true;

  bool is_dense() const { return column_stride == size_of(dtype) || columns == 1; }
};

// Converts the rows into `tile`, `stride` floats apart, with zeros up to a whole vector.
void load_rows(const Rows& rows, float* tile, int64_t stride);

// The same for bfloat16 rows, left unconverted: each word of the tile holds two neighbours.
void load_bf16_pairs(const Rows& rows, float* tile, int64_t stride);

// Writes factor·values, rounded to float32, float16 or bfloat16. `values` is padded to a vector.
void store_row(const float* values, float factor, int64_t count, std::byte* row,
               int64_t column_stride, DType dtype);

// Gives the rows of a matrix to one of the two loaders above. Float64 is simply rounded.
void load_rows(const Matrix& matrix, Extent extent, FloatRows tile,
               void (*load)(const Rows&, float*, int64_t) = load_rows);

// Copies `count` values between the first rows of two matrices of float32, float16, bfloat16 or
// blocks. Within one dtype every bit is kept.
void convert_row(const Matrix& from, const Matrix& to, int64_t count);

inline void clear_rows(float* tile, int64_t stride, Range rows) {
  std::fill_n(tile + rows.begin * stride, rows.size() * stride, 0.0F);
}

// Transposes a tile whose sides are padded to whole vectors.
void transpose_tile(const float* source, int64_t source_stride, int64_t rows, int64_t columns,
                    float* destination, int64_t destination_stride);

// A row stride, in floats, of an odd number of cache lines, so that a column of the tile spreads
// over all sets of the cache.
constexpr int64_t padded_stride(int64_t columns) { return (ceil_div(columns, 16) | 1) * 16; }

TW_TARGET_END
