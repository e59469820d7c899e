#include "cpu/matmul/kernels.hpp"

TW_TARGET_BEGIN
namespace {

Matrix matrix_at(const TensorView& view, const Dims& entry) {
  const int64_t size = size_of(view.dtype);
  return {{address_of(view, entry), view.strides[entry.size()] * size,
           view.strides[entry.size() + 1] * size},
          view.dtype};
}

}  // namespace

Product::Product(const MatmulProblem& problem, int64_t entry) {
  const Dims at = unravel(entry, problem.batch);
  a = matrix_at(problem.a, at);
  b = matrix_at(problem.b, at);
  out = matrix_at(problem.out, at);
  if (problem.bias) bias = matrix_at(*problem.bias, at);
}

Product Product::with_result_transposed() const {
  Product turned = *this;
  turned.out = out.transposed();
  if (bias) turned.bias = bias->transposed();
  return turned;
}

void Product::finish_row(int64_t row, Range columns, float* sums) const {
  if (bias) {
    float added[kMaxFinishedColumns];
    load_rows(bias->from(row, columns.begin), {1, columns.size()}, {added, 0});
    for (int64_t at = 0; at < columns.size(); at += kLanes) {
      store(sums + at, load(sums + at) + load(added + at));
    }
  }
  store_row(sums, 1, columns.size(), out.from(row, columns.begin).data, out.column_stride,
            out.dtype);
}

TW_TARGET_END
