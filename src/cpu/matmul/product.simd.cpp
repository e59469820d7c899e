// The operands of one product, and what follows its sums.

#include "cpu/matmul/kernels.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/simd/store_two.hpp"

TW_TARGET_BEGIN
namespace {

void add_row(const Matrix& matrix, int64_t row, Range columns, float* sums) {
  const Matrix part = matrix.from(row, columns.begin);
  const int64_t count = columns.size();
  const auto add = [=](const auto* values) {
    for (int64_t at = 0; at < count; at += kLanes)
      store(sums + at, load(sums + at) + load(values + at));
  };
  if (part.has_dense_rows() && count % kLanes == 0) {
    return visit_narrow_float(part.dtype,
                              [&]<class T>() { add(reinterpret_cast<const T*>(part.data)); });
  }
  float loaded[kMostFinishedColumns];
  load_rows(part, {1, count}, {loaded, 0});
  add(loaded);
}

template <class T>
void store_dense_rows(FloatRows sums, Extent extent, const Plane to) {
  for (int64_t row = 0; row < extent.rows; ++row) {
    const float* from = sums[row];
    T* values = reinterpret_cast<T*>(to.data + row * to.row_stride);
    int64_t at = 0;
    if constexpr (kIsHalf<T>) {
      for (; at + 2 * kLanes <= extent.columns; at += 2 * kLanes)
        store_bits(values + at, encode_two<T>(load(from + at), load(from + at + kLanes)));
    }
    for (; at + kLanes <= extent.columns; at += kLanes) store(values + at, load(from + at));
    if (at < extent.columns) store_first(values + at, load(from + at), extent.columns - at);
  }
}

}  // namespace

Matrix matrix_at(const TensorView& view, const Dims& at) {
  // An empty tensor may have any storage and offset, so no address may be formed from them.
  if (std::ranges::count(view.sizes, 0) > 0) return {{}, view.dtype};
  const int64_t size = size_of(view.dtype);
  return {{address_of(view, at), view.strides[view.rank() - 2] * size,
           view.strides[view.rank() - 1] * size},
          view.dtype};
}

void activate(Activation activation, float* values, int64_t count) {
  const auto apply = [=](auto function) {
    for (int64_t at = 0; at < count; at += kLanes) store(values + at, function(load(values + at)));
  };
  switch (activation) {
    case Activation::none:
      return;
    case Activation::relu:
      return apply([](F32 x) TW_INLINE_LAMBDA { return max(F32{}, x); });
    case Activation::gelu:
      return apply([](F32 x) TW_INLINE_LAMBDA { return gelu(x); });
    case Activation::gelu_tanh:
      return apply([](F32 x) TW_INLINE_LAMBDA { return gelu_tanh(x); });
    case Activation::silu:
      return apply([](F32 x) TW_INLINE_LAMBDA { return x * sigmoid(x); });
  }
}

Product::Product(const MatmulProblem& problem, const Dims& at, const Dims& weights_at)
    : k(problem.k),
      x(matrix_at(problem.x, at)),
      weights(matrix_at(problem.weights.view, weights_at)),
      out(matrix_at(problem.out, at)),
      activation(problem.activation),
      packed_columns(rows_in_panels(problem.weights)) {
  if (problem.bias) bias = matrix_at(*problem.bias, at);
  if (problem.residual) residual = matrix_at(*problem.residual, at);
}

Product::Product(const MatmulProblem& problem, const Dims& at) : Product(problem, at, at) {}

Product::Product(const MatmulProblem& problem, int64_t entry)
    : Product(problem, unravel(entry, problem.batch)) {}

bool Product::can_sum_in_result() const {
  const auto is_result = [&](const auto& added) { return added && added->data == out.data; };
  return out.dtype == DType::f32 && out.has_dense_rows() && !is_result(bias) &&
         !is_result(residual);
}

void Product::load_x(Range rows, Range depth, FloatRows tile,
                     void (*load)(const Rows&, float*, int64_t)) const {
  if (x_offsets == nullptr) {
    return load_rows(x.from(rows.begin, depth.begin), {rows.size(), depth.size()}, tile, load);
  }
  load({x.from(0, depth.begin).data, x_offsets + rows.begin, rows.size(), depth.size(),
        x.column_stride, x.dtype},
       tile.data, tile.stride);
}

Product Product::with_result_transposed() const {
  Product turned = *this;
  turned.out = out.transposed();
  if (bias) turned.bias = bias->transposed();
  if (residual) turned.residual = residual->transposed();
  return turned;
}

void Product::finish_row(int64_t row, Range columns, float* sums) const {
  if (bias) add_row(*bias, row, columns, sums);
  activate(activation, sums, columns.size());
  if (residual) add_row(*residual, row, columns, sums);
  std::byte* target = out_row(row) + columns.begin * out.column_stride;
  if (target == reinterpret_cast<std::byte*>(sums)) return;
  store_row(sums, 1, columns.size(), target, out.column_stride, out.dtype);
}

void Product::finish_rows(Range rows, Range columns, FloatRows sums) const {
  // A bias that all rows share is loaded once for them, which counts where they are short.
  const bool shares_bias = bias && bias->row_stride == 0 && columns.size() < 4 * kLanes &&
                           activation == Activation::none && !residual;
  if ((has_epilogue() && !shares_bias) || out_offsets != nullptr || !out.has_dense_rows()) {
    for (int64_t row = 0; row < rows.size(); ++row)
      finish_row(rows.begin + row, columns, sums[row]);
    return;
  }
  if (shares_bias) {
    float loaded[4 * kLanes];
    load_rows(bias->from(0, columns.begin), {1, columns.size()}, {loaded, 0});
    for (int64_t at = 0; at < columns.size(); at += kLanes) {
      for (int64_t row = 0; row < rows.size(); ++row)
        store(sums[row] + at, load(sums[row] + at) + load(loaded + at));
    }
  }
  visit_narrow_float(out.dtype, [&]<class T>() {
    store_dense_rows<T>(sums, {rows.size(), columns.size()}, out.from(rows.begin, columns.begin));
  });
}

TW_TARGET_END
