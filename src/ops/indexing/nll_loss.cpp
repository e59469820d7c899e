#include "ops/indexing/plans.hpp"
#include "ops/indexing/problem.hpp"
#include "ops/planner.hpp"

namespace tilewright {
namespace {

TensorView classes_first(const TensorView& x) { return x.rank() == 1 ? x : transpose(x, 0, 1); }

// Returns the shape of the loss.
Shape check_loss(Arguments& check, const TensorView& x, const TensorView& target,
                 const NllLossOptions& options) {
  check.input("x", x);
  check.floating("x", x);
  if (x.rank() == 0) check.fail("x must be [samples, classes, ...] or [classes], got ", x.sizes);
  if (options.reduction > LossReduction::sum) {
    check.fail("reduction must be a LossReduction, got ", static_cast<int>(options.reduction));
  }
  const Dims sizes = classes_first(x).sizes;
  check.input("target", target);
  check.index_dtype("target", target);
  check.sizes("target", target, {sizes.begin() + 1, sizes.end()});
  if (options.weight) {
    check.input("weight", *options.weight);
    check.dtype("weight", *options.weight, x.dtype);
    check.sizes("weight", *options.weight, {sizes[0]});
  }
  return options.reduction == LossReduction::none ? Shape(target) : Shape();
}

StepOf<NllLossProblem>& add_loss(Planner& plan, const TensorView& x, const TensorView& losses,
                                 const TensorView& target, const NllLossOptions& options,
                                 bool is_backward) {
  const TensorView scores = classes_first(x);
  const IndexCheck classes{plan.op(), target, scores.sizes[0], options.ignore_index};
  auto& step =
      plan.add(&Backend::nll_loss, NllLossProblem{scores, losses, classes, options, is_backward});
  step.reads("target", step.problem.target.index);
  step.reads("weight", step.problem.options.weight);
  return step;
}

}  // namespace

Plan plan_nll_loss(const TensorView& x, const TensorView& target, const NllLossOptions& options,
                   const Out& out, const Context& context) {
  return Planner::make("nll_loss", context, [&](Planner& plan) {
    const Result loss = plan.result("out", out, x.dtype, check_loss(plan, x, target, options));
    auto& step = add_loss(plan, x, loss.view, target, options, false);
    step.reads("x", step.problem.scores);
    step.writes(loss, step.problem.losses);
  });
}

Plan plan_nll_loss_backward(const TensorView& grad_output, const TensorView& x,
                            const TensorView& target, const NllLossOptions& options, const Out& out,
                            const Context& context) {
  return Planner::make("nll_loss_backward", context, [&](Planner& plan) {
    const Shape loss = check_loss(plan, x, target, options);
    plan.input("grad_output", grad_output);
    plan.dtype("grad_output", grad_output, x.dtype);
    plan.sizes("grad_output", grad_output, loss.sizes());
    const Result gradient = plan.result_like("out", out, x);
    auto& step = add_loss(plan, gradient.view, grad_output, target, options, true);
    step.reads("grad_output", step.problem.losses);
    step.writes(gradient, step.problem.scores);
  });
}

void nll_loss(const TensorView& x, const TensorView& target, const TensorView& out,
              const NllLossOptions& options, Context& context) {
  plan_nll_loss(x, target, options, out, context).run(context);
}

void nll_loss_backward(const TensorView& grad_output, const TensorView& target,
                       const TensorView& grad_x, const NllLossOptions& options, Context& context) {
  plan_nll_loss_backward(grad_output, grad_x, target, options, grad_x, context).run(context);
}

}  // namespace tilewright
