#include "tilewright/matmul.hpp"

#include "core/element.hpp"
#include "ops/matmul/plans.hpp"
#include "ops/matmul/problem.hpp"
#include "ops/planner.hpp"

namespace tilewright {
namespace {

void check_plain(const Planner& plan, std::string_view name, const TensorView& view) {
  if (is_quantized(view.dtype))
    plan.fail<TypeError>(name, " must not be quantised, got ", view.dtype);
}

// Integers are left to the kernels to refuse, as long as both factors agree.
void check_factor_dtypes(const Planner& plan, const TensorView& x, std::string_view name,
                         const TensorView& weights) {
  check_plain(plan, "x", x);
  if (!is_floating(x.dtype) || !(is_floating(weights.dtype) || is_quantized(weights.dtype))) {
    plan.dtype(name, weights, x.dtype);
  }
}

// Entries that share the weights are more rows of one product, which reads them once.
bool fold_batch_into_rows(MatmulProblem& problem) {
  const int axis = problem.batch.size() - 1;
  if (axis < 0) return false;
  const int64_t entries = problem.batch[axis];
  const std::array by_row{&problem.x, &problem.out, problem.bias ? &*problem.bias : nullptr,
                          problem.residual ? &*problem.residual : nullptr};
  const auto is_evenly_spaced = [&](const TensorView* view) {
    return view == nullptr || problem.m == 1 ||
           (view->strides[axis] % problem.m == 0 &&
            view->strides[axis] / problem.m == view->strides[axis + 1]);
  };
  TensorView& weights = problem.weights.view;
  if (entries > 1 &&
      (weights.strides[axis] != 0 || !std::ranges::all_of(by_row, is_evenly_spaced))) {
    return false;
  }
  for (TensorView* view : by_row) {
    if (view == nullptr) continue;
    *view = select(*view, problem.m == 1 ? axis + 1 : axis, 0);
    view->sizes[axis] = entries * problem.m;
  }
  weights = select(weights, axis, 0);
  problem.batch = drop_last(problem.batch, 1);
  problem.m *= entries;
  return true;
}

void add_product(Planner& plan, const MatmulProblem& problem, std::string_view x_name,
                 std::string_view weights_name, const Result& result) {
  auto& step = plan.add(&Backend::matmul, problem);
  step.reads(x_name, step.problem.x);
  step.reads(weights_name, step.problem.weights.view);
  step.reads("experts", step.problem.experts);
  if (problem.bias) step.reads_in_place("bias", *step.problem.bias);
  if (problem.residual) step.reads_in_place("residual", *step.problem.residual);
  step.writes(result, step.problem.out);
  if (problem.weights.view.dtype != DType::f64) step.allows_misaligned(step.problem.weights.view);
  step.allows_misaligned(step.problem.x);
  if (problem.bias) step.allows_misaligned(*step.problem.bias);
}

// Which axis of the second factor is summed over.
enum class Summed : bool { rows, columns };

// The two factors as the caller named and shaped them.
class Factors {
 public:
  Factors(Planner& plan, std::string_view a_name, const TensorView& a, std::string_view b_name,
          const Weights& weights, Summed summed)
      : plan_(plan),
        a_name_(a_name),
        b_name_(b_name),
        a_is_vector_(a.rank() == 1),
        b_is_vector_(weights.view.rank() == 1),
        weights_(weights) {
    const TensorView& b = weights.view;
    plan.input(a_name, a);
    check_weights(plan, b_name, weights);
    summed == Summed::rows ? plan.dtype(b_name, b, a.dtype)
                           : check_factor_dtypes(plan, a, b_name, b);
    if (a.rank() == 0 || b.rank() == 0) {
      plan.fail(a_name, " and ", b_name, " must have at least one dimension, got ", a.sizes,
                " and ", b.sizes);
    }
    x_ = a_is_vector_ ? unsqueeze(a, 0) : a;
    if (b_is_vector_) {
      weights_.view = unsqueeze(b, 0);
    } else if (summed == Summed::rows) {
      weights_.view = transpose(b, b.rank() - 2, b.rank() - 1);
    }
    if (row_length(x_) != row_length(weights_.view)) {
      plan.fail(b_name, " must have ", row_length(x_), " terms for each sum, like ", a_name, " ",
                a.sizes, ", got ", row_length(weights_.view), " in ", b.dtype, b.sizes);
    }
    const auto batch = Shape(a).without_last(2).broadcast_with(Shape(b).without_last(2));
    if (!batch) plan.fail("the batch dimensions must broadcast, got ", a.sizes, " and ", b.sizes);
    batch_ = batch->sizes();
    shape_ = a_is_vector_ ? *batch : batch->then(a, -2);
    if (!b_is_vector_) shape_ = shape_.then(b, summed == Summed::rows ? -1 : -2);
  }

  void multiply(const std::optional<TensorView>& bias, const Epilogue& epilogue, const Out& out) {
    const Result result = plan_.result("out", out, x_.dtype, shape_);
    if (epilogue.activation > Activation::silu) {
      plan_.fail("activation must be an Activation, got ", static_cast<int>(epilogue.activation));
    }
    const TensorView& weights = weights_.view;
    const int64_t m = x_.sizes[x_.rank() - 2];
    const int64_t n = weights.sizes[weights.rank() - 2];
    MatmulProblem problem{
        .batch = batch_,
        .m = m,
        .n = n,
        .k = row_length(x_),
        .all_rows = m,
        .x = broadcast_to(x_, append(batch_, {m, row_length(x_)})),
        .weights = {broadcast_to(weights, append(batch_, {n, weights.sizes[weights.rank() - 1]})),
                    weights_.panel_columns},
        .out = as_matrices(result.view),
        .bias = addend("bias", bias),
        .residual = addend("residual", epilogue.residual),
        .activation = epilogue.activation};
    if (element_count(shape_.sizes()) == 0) return;
    for (int axis = batch_.size() - 1; axis >= 0; --axis) {
      if (batch_[axis] > 1 && problem.weights.view.strides[axis] != 0) break;
      problem.all_rows *= batch_[axis];
    }
    while (fold_batch_into_rows(problem)) {
    }
    add_product(plan_, problem, a_name_, b_name_, result);
  }

 private:
  // Puts back the axes that vectors left out of a result.
  TensorView as_matrices(TensorView view) const {
    if (a_is_vector_) view = unsqueeze(view, batch_.size());
    return b_is_vector_ ? unsqueeze(view, view.rank()) : view;
  }

  std::optional<TensorView> addend(std::string_view name, const std::optional<TensorView>& view) {
    if (!view) return view;
    if (view->dtype != x_.dtype && view->dtype != DType::f32 && !is_half(view->dtype)) {
      plan_.fail<TypeError>(name, " must be float32, float16 or bfloat16, got ", view->dtype);
    }
    return as_matrices(plan_.broadcast(name, *view, shape_.sizes()));
  }

  Planner& plan_;
  std::string_view a_name_, b_name_;
  bool a_is_vector_, b_is_vector_;
  TensorView x_;
  Weights weights_;
  Dims batch_;
  Shape shape_;
};

}  // namespace

Plan plan_matmul(const TensorView& a, const TensorView& b, const Out& out, const Context& context) {
  return Planner::make("matmul", context, [&](Planner& plan) {
    Factors(plan, "a", a, "b", b, Summed::rows).multiply({}, {}, out);
  });
}

Plan plan_linear(const TensorView& x, const Weights& weight, const std::optional<TensorView>& bias,
                 const Epilogue& epilogue, const Out& out, const Context& context) {
  const auto describe = [&](Planner& plan) {
    if (weight.view.rank() > 2) plan.fail("weight must be [n, k], got ", weight.view.sizes);
    Factors(plan, "x", x, "weight", weight, Summed::columns).multiply(bias, epilogue, out);
  };
  return Planner::make("linear", context, describe, Quantized::allowed);
}

Plan plan_batched_linear(const TensorView& x, const Weights& weights, const Out& out,
                         const Context& context) {
  const auto describe = [&](Planner& plan) {
    Factors(plan, "x", x, "weights", weights, Summed::columns).multiply({}, {}, out);
  };
  return Planner::make("linear", context, describe, Quantized::allowed);
}

Plan plan_linear_experts(const TensorView& x, const Weights& weights, const TensorView& experts,
                         const Out& out, const Context& context) {
  const auto describe = [&](Planner& plan) {
    const TensorView& view = weights.view;
    plan.input("x", x);
    check_weights(plan, "weights", weights);
    check_factor_dtypes(plan, x, "weights", view);
    plan.input("experts", experts);
    plan.index_dtype("experts", experts);
    if (view.rank() != 3) plan.fail("weights must be [experts, n, k], got ", view.sizes);
    if (experts.rank() != 2) plan.fail("experts must be [tokens, chosen], got ", experts.sizes);
    const int64_t tokens = experts.sizes[0];
    const int64_t chosen = experts.sizes[1];
    const int64_t k = row_length(view);
    const Dims by_choice{tokens, chosen, k};
    if (x.sizes != Dims{tokens, k} && x.sizes != by_choice && x.sizes != Dims{tokens, 1, k}) {
      plan.fail("x must be ", Dims{tokens, k}, " or ", by_choice, ", got ", x.sizes);
    }
    plan.shape("x for every choice", by_choice);
    const Result result = plan.result("out", out, x.dtype, Shape(experts).then(view, 1));
    if (element_count(result.view.sizes) == 0) return;
    add_product(plan,
                {.batch = {tokens},
                 .m = chosen,
                 .n = view.sizes[1],
                 .k = k,
                 .all_rows = tokens * chosen,
                 .x = broadcast_to(x.rank() == 2 ? unsqueeze(x, 1) : x, by_choice),
                 .weights = weights,
                 .out = result.view,
                 .experts = experts},
                "x", "weights", result);
  };
  return Planner::make("linear_experts", context, describe, Quantized::allowed);
}

Dims matmul_shape(const TensorView& a, const TensorView& b) {
  return plan_matmul(a, b, {}, default_context()).results()[0].view.sizes;
}

void matmul(const TensorView& a, const TensorView& b, const TensorView& out, Context& context) {
  plan_matmul(a, b, out, context).run(context);
}

Dims linear_shape(const TensorView& x, const TensorView& weight) {
  return plan_linear(x, weight, {}, {}, {}, default_context()).results()[0].view.sizes;
}

void linear(const TensorView& x, const TensorView& weight, const std::optional<TensorView>& bias,
            const TensorView& out, Context& context) {
  linear(x, weight, bias, {}, out, context);
}

void linear(const TensorView& x, const Weights& weight, const std::optional<TensorView>& bias,
            const Epilogue& epilogue, const TensorView& out, Context& context) {
  plan_linear(x, weight, bias, epilogue, out, context).run(context);
}

void linear_experts(const TensorView& x, const Weights& weights, const TensorView& experts,
                    const TensorView& out, Context& context) {
  plan_linear_experts(x, weights, experts, out, context).run(context);
}

}  // namespace tilewright
