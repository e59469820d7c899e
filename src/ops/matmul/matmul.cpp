#include "tilewright/matmul.hpp"

#include "ops/arguments.hpp"
#include "ops/matmul/problem.hpp"

namespace tilewright {
namespace {

// The two factors as the caller named and shaped them.
class Factors {
 public:
  Factors(Arguments& check, std::string_view a_name, const TensorView& a, std::string_view b_name,
          const TensorView& b, bool is_b_transposed)
      : check_(check), a_is_vector_(a.rank() == 1), b_is_vector_(b.rank() == 1) {
    check.input(a_name, a);
    check.input(b_name, b);
    check.dtype(b_name, b, a.dtype);
    if (a.rank() == 0 || b.rank() == 0) {
      check.fail(a_name, " and ", b_name, " must have at least one dimension, got ", a.sizes,
                 " and ", b.sizes);
    }
    if (is_b_transposed && b.rank() > 2) check.fail(b_name, " must be [n, k], got ", b.sizes);
    a_ = a_is_vector_ ? unsqueeze(a, 0) : a;
    b_ = b_is_vector_ ? unsqueeze(b, 1) : is_b_transposed ? transpose(b, 0, 1) : b;
    if (k() != b_.sizes[b_.rank() - 2]) {
      check.fail(b_name, " must have ", k(), " terms for each sum, like ", a_name, " ", a.sizes,
                 ", got ", b.sizes);
    }
    const auto batch = broadcast_shapes(drop_last(a_.sizes, 2), drop_last(b_.sizes, 2));
    if (!batch) check.fail("the batch dimensions must broadcast, got ", a.sizes, " and ", b.sizes);
    batch_ = *batch;
    check.shape("the result", result_shape());
  }

  Dims result_shape() const {
    Dims shape = batch_;
    if (!a_is_vector_) shape.push_back(m());
    if (!b_is_vector_) shape.push_back(n());
    return shape;
  }

  void multiply(const std::optional<TensorView>& bias, const TensorView& out, Context& context) {
    check_.output("out", out, a_.dtype, result_shape());
    MatmulProblem problem{batch_,
                          m(),
                          n(),
                          k(),
                          broadcast_to(a_, append(batch_, {m(), k()})),
                          broadcast_to(b_, append(batch_, {k(), n()})),
                          as_matrices(out),
                          std::nullopt,
                          may_overlap(out, a_) || may_overlap(out, b_)};
    if (bias) {
      check_.dtype("bias", *bias, a_.dtype);
      const TensorView spread = check_.broadcast("bias", *bias, out.sizes);
      problem.bias = as_matrices(spread);
      problem.out_overlaps_input |= may_overlap(out, spread) && !same_elements(out, spread);
    }
    const Backend& backend = check_.backend();
    if (element_count(out.sizes) == 0) return;
    while (fold_batch_into_rows(problem)) {
    }
    backend.matmul.run(problem, context);
  }

 private:
  int64_t m() const { return a_.sizes[a_.rank() - 2]; }
  int64_t k() const { return a_.sizes[a_.rank() - 1]; }
  int64_t n() const { return b_.sizes[b_.rank() - 1]; }

  // Puts back the axes that vectors left out of a result.
  TensorView as_matrices(TensorView view) const {
    if (a_is_vector_) view = unsqueeze(view, batch_.size());
    return b_is_vector_ ? unsqueeze(view, view.rank()) : view;
  }

  // Entries that share b are more rows of one product, which reads b once.
  static bool fold_batch_into_rows(MatmulProblem& problem) {
    const int axis = problem.batch.size() - 1;
    if (axis < 0) return false;
    const int64_t entries = problem.batch[axis];
    const std::array by_row{&problem.a, &problem.out, problem.bias ? &*problem.bias : nullptr};
    const auto is_evenly_spaced = [&](const TensorView* view) {
      return view == nullptr || problem.m == 1 ||
             (view->strides[axis] % problem.m == 0 &&
              view->strides[axis] / problem.m == view->strides[axis + 1]);
    };
    if (entries > 1 &&
        (problem.b.strides[axis] != 0 || !std::ranges::all_of(by_row, is_evenly_spaced))) {
      return false;
    }
    for (TensorView* view : by_row) {
      if (view == nullptr) continue;
      *view = select(*view, problem.m == 1 ? axis + 1 : axis, 0);
      view->sizes[axis] = entries * problem.m;
    }
    problem.b = select(problem.b, axis, 0);
    problem.batch = drop_last(problem.batch, 1);
    problem.m *= entries;
    return true;
  }

  Arguments& check_;
  bool a_is_vector_, b_is_vector_;
  TensorView a_, b_;
  Dims batch_;
};

}  // namespace

Dims matmul_shape(const TensorView& a, const TensorView& b) {
  Arguments check("matmul");
  return Factors(check, "a", a, "b", b, false).result_shape();
}

void matmul(const TensorView& a, const TensorView& b, const TensorView& out, Context& context) {
  Arguments check("matmul");
  Factors(check, "a", a, "b", b, false).multiply(std::nullopt, out, context);
}

Dims linear_shape(const TensorView& x, const TensorView& weight) {
  Arguments check("linear");
  return Factors(check, "x", x, "weight", weight, true).result_shape();
}

void linear(const TensorView& x, const TensorView& weight, const std::optional<TensorView>& bias,
            const TensorView& out, Context& context) {
  Arguments check("linear");
  Factors(check, "x", x, "weight", weight, true).multiply(bias, out, context);
}

}  // namespace tilewright
