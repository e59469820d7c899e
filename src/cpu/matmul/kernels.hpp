// What the files of this folder offer one another.
#pragma once

#include "cpu/tile/rows.hpp"
#include "ops/matmul/problem.hpp"
#include "tilewright/context.hpp"

TW_TARGET_BEGIN

// One matrix of a batch, with strides in bytes.
struct Matrix {
  std::byte* data;
  int64_t row_stride;
  int64_t column_stride;
  DType dtype;

  Matrix transposed() const { return {data, column_stride, row_stride, dtype}; }
  bool lies_by_rows() const { return std::abs(column_stride) <= std::abs(row_stride); }
  std::byte* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }

  // Converts a part into `tile`, as load_rows does.
  void load(Range rows, Range columns, float* tile, int64_t stride) const;
};

// One entry of a problem's batch.
struct Product {
  Product(const MatmulProblem& problem, int64_t entry);

  // The same with the result's rows and columns exchanged, for finish_row.
  Product with_result_transposed() const;

  // Adds the bias to at most kMaxFinishedColumns sums, which are padded to a vector, and stores
  // them.
  void finish_row(int64_t row, Range columns, float* sums) const;

  Matrix a, b, out;
  std::optional<Matrix> bias;
};

inline constexpr int64_t kMaxFinishedColumns = 1024;

void multiply_in_tiles(const MatmulProblem& problem, Context& context);

// For few rows of a, and a b whose rows or columns are dense.
void multiply_few_rows(const MatmulProblem& problem, Context& context);

TW_TARGET_END
