#include "ops/attention/call.hpp"
#include "ops/attention/plans.hpp"
#include "ops/planner.hpp"

namespace tilewright {
namespace {

using GradientResults = std::array<std::optional<Result>, std::tuple_size_v<WantedGradients>>;

GradientResults declare_gradients(Planner& plan, const AttentionGradients& arguments,
                                  const WantedGradients& wanted) {
  static constexpr std::array kNames{"q's gradient",      "k's gradient",
                                     "v's gradient",      "a bias's gradient",
                                     "a bias's gradient", "the sinks' gradient"};
  GradientResults results;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!wanted[i]) continue;
    const auto& argument = *all_of(arguments)[i];
    if (!argument) plan.fail(kNames[i], " is wanted, but its argument is absent");
    plan.floating(kNames[i], *argument);
    results[i] = plan.result_like(kNames[i], *wanted[i], *argument);
  }
  return results;
}

AttentionGradients arrange_gradients(AttentionCall& call, const GradientResults& results) {
  const auto& [q, k, v, first_bias, second_bias, sinks] = results;
  AttentionGradients arranged;
  if (q) arranged.q = call.like_rows(q->view);
  if (k) arranged.k = call.like_keys(k->view);
  if (v) arranged.v = call.like_keys(v->view);
  if (first_bias) arranged.biases[0] = call.like_scores("bias", first_bias->view);
  if (second_bias) arranged.biases[1] = call.like_scores("bias", second_bias->view);
  if (sinks) arranged.sinks = call.like_heads("sinks", sinks->view);
  return arranged;
}

void add_backward_step(Planner& plan, const AttentionBackwardProblem& problem,
                       const GradientResults& results) {
  auto& step = plan.add(&Backend::attention_backward, problem);
  list_inputs(step, step.problem.forward);
  step.reads("out", step.problem.forward.out);
  step.reads("lse", step.problem.forward.lse);
  step.reads("grad_out", step.problem.grad_out);
  step.reads("grad_lse", step.problem.grad_lse);
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i]) step.writes_apart(*results[i], **all_of(step.problem.gradients)[i]);
  }
}

void add_zeros(Planner& plan, const Result& result) {
  static constexpr float kZero = 0;
  if (plan.device() != Device{}) plan.fail<NotImplementedError>("this device has no such kernel");
  plan.add_copy("zero", broadcast_to(view(&kZero, {}), result.view.sizes), result, result.view);
}

}  // namespace

Plan plan_attention_backward(const TensorView& grad_out, const TensorView& q, const TensorView& k,
                             const TensorView& v, const TensorView& out,
                             const AttentionOptions& options,
                             const std::optional<TensorView>& grad_lse,
                             const WantedGradients& wanted, const Context& context) {
  const auto describe = [&](Planner& plan) {
    AttentionCall call(plan, q, k, v, options);
    call.read_options(options);
    // The weights are computed again, and would not fit the log-sum-exp of rounded scores.
    if (options.precision != Precision::exact)
      plan.fail("the forward call must be exact, not fast");
    if (!options.lse) plan.fail("lse must be the forward call's, got none");
    const auto input = [&](std::string_view name, const TensorView& view, bool is_lse) {
      plan.input(name, view);
      plan.dtype(name, view, is_lse ? DType::f32 : q.dtype);
      plan.sizes(name, view, drop_last(call.shape.sizes(), is_lse ? 1 : 0));
      return is_lse ? call.like_lse(view) : call.like_rows(view);
    };
    call.problem.out = input("out", out, false);
    call.problem.lse = input("lse", *options.lse, true);
    AttentionBackwardProblem problem{call.problem, input("grad_out", grad_out, false), {}, {}};
    if (grad_lse) problem.grad_lse = input("grad_lse", *grad_lse, true);
    const auto results = declare_gradients(plan, {q, k, v, options.biases, options.sinks}, wanted);
    problem.gradients = arrange_gradients(call, results);

    const bool has_rows = element_count(call.shape.sizes()) > 0;
    if (has_rows) add_backward_step(plan, problem, results);
    // Broadcast to an empty axis, a gradient has elements that no kernel sees.
    for (std::size_t i = 0; i < results.size(); ++i) {
      const auto& arranged = *all_of(problem.gradients)[i];
      if (arranged && (!has_rows || element_count(arranged->sizes) == 0)) {
        add_zeros(plan, *results[i]);
      }
    }
  };
  return Planner::make("attention_backward", context, describe, Quantized::allowed);
}

void attention_backward(const TensorView& grad_out, const TensorView& q, const TensorView& k,
                        const TensorView& v, const TensorView& out,
                        const AttentionGradients& gradients, const AttentionOptions& options,
                        const std::optional<TensorView>& grad_lse, Context& context) {
  WantedGradients wanted;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (const auto& gradient = *all_of(gradients)[i]) wanted[i].emplace(gradient);
  }
  plan_attention_backward(grad_out, q, k, v, out, options, grad_lse, wanted, context).run(context);
}

}  // namespace tilewright
