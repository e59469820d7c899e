// What the files of this folder offer one another.
#pragma once

#include "cpu/tile/rows.hpp"
#include "ops/matmul/problem.hpp"
#include "tilewright/context.hpp"

TW_TARGET_BEGIN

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
