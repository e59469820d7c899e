#include "tilewright/matmul.hpp"

#include "ops/matmul/plans.hpp"
#include "ops/matmul/problem.hpp"
#include "ops/planner.hpp"

namespace tilewright {
namespace {

// The two factors as the caller named and shaped them.
class Factors {
 public:
  Factors(Planner& plan, std::string_view a_name, const TensorView& a, std::string_view b_name,
          const TensorView& b, bool is_b_transposed)
      : plan_(plan),
        a_name_(a_name),
        b_name_(b_name),
        a_is_vector_(a.rank() == 1),
        b_is_vector_(b.rank() == 1) {
    plan.input(a_name, a);
    plan.input(b_name, b);
    plan.dtype(b_name, b, a.dtype);
    if (a.rank() == 0 || b.rank() == 0) {
      plan.fail(a_name, " and ", b_name, " must have at least one dimension, got ", a.sizes,
                " and ", b.sizes);
    }
    if (is_b_transposed && b.rank() > 2) plan.fail(b_name, " must be [n, k], got ", b.sizes);
    a_ = a_is_vector_ ? unsqueeze(a, 0) : a;
    b_ = b_is_vector_ ? unsqueeze(b, 1) : is_b_transposed ? transpose(b, 0, 1) : b;
    if (k() != b_.sizes[b_.rank() - 2]) {
      plan.fail(b_name, " must have ", k(), " terms for each sum, like ", a_name, " ", a.sizes,
                ", got ", b.sizes);
    }
    const auto batch = Shape(a).without_last(2).broadcast_with(Shape(b).without_last(2));
    if (!batch) plan.fail("the batch dimensions must broadcast, got ", a.sizes, " and ", b.sizes);
    batch_ = batch->sizes();
    shape_ = a_is_vector_ ? *batch : batch->then(a, -2);
    if (!b_is_vector_) shape_ = shape_.then(b, is_b_transposed ? 0 : -1);
  }

  void multiply(const std::optional<TensorView>& bias, const Out& out) {
    const Result result = plan_.result("out", out, a_.dtype, shape_);
    MatmulProblem problem{batch_,
                          m(),
                          n(),
                          k(),
                          broadcast_to(a_, append(batch_, {m(), k()})),
                          broadcast_to(b_, append(batch_, {k(), n()})),
                          as_matrices(result.view),
                          std::nullopt};
    if (bias) {
      plan_.dtype("bias", *bias, a_.dtype);
      problem.bias = as_matrices(plan_.broadcast("bias", *bias, shape_.sizes()));
    }
    if (element_count(shape_.sizes()) == 0) return;
    while (fold_batch_into_rows(problem)) {
    }
    auto& step = plan_.add(&Backend::matmul, problem);
    step.reads(a_name_, step.problem.a);
    step.reads(b_name_, step.problem.b);
    if (bias) step.reads_in_place("bias", *step.problem.bias);
    step.writes(result, step.problem.out);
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

  Planner& plan_;
  std::string_view a_name_, b_name_;
  bool a_is_vector_, b_is_vector_;
  TensorView a_, b_;
  Dims batch_;
  Shape shape_;
};

}  // namespace

Plan plan_matmul(const TensorView& a, const TensorView& b, const Out& out, const Context& context) {
  return Planner::make("matmul", context, [&](Planner& plan) {
    Factors(plan, "a", a, "b", b, false).multiply(std::nullopt, out);
  });
}

Plan plan_linear(const TensorView& x, const TensorView& weight,
                 const std::optional<TensorView>& bias, const Out& out, const Context& context) {
  return Planner::make("linear", context, [&](Planner& plan) {
    Factors(plan, "x", x, "weight", weight, true).multiply(bias, out);
  });
}

Dims matmul_shape(const TensorView& a, const TensorView& b) {
  return plan_matmul(a, b, {}, default_context()).results()[0].view.sizes;
}

void matmul(const TensorView& a, const TensorView& b, const TensorView& out, Context& context) {
  plan_matmul(a, b, out, context).run(context);
}

Dims linear_shape(const TensorView& x, const TensorView& weight) {
  return plan_linear(x, weight, {}, {}, default_context()).results()[0].view.sizes;
}

void linear(const TensorView& x, const TensorView& weight, const std::optional<TensorView>& bias,
            const TensorView& out, Context& context) {
  plan_linear(x, weight, bias, out, context).run(context);
}

}  // namespace tilewright
