#include "ops/attention/call.hpp"
#include "ops/attention/plans.hpp"
#include "ops/planner.hpp"

namespace tilewright {

Plan plan_attention(const TensorView& q, const TensorView& k, const TensorView& v,
                    const AttentionOptions& options, const Out& out, bool wants_lse,
                    const Context& context) {
  const auto describe = [&](Planner& plan) {
    AttentionCall call(plan, q, k, v, options);
    const Result result = plan.result("out", out, q.dtype, call.shape);
    call.problem.out = call.like_rows(result.view);
    call.read_options(options);
    std::optional<Result> lse;
    if (options.lse || wants_lse) {
      lse = plan.result("lse", options.lse, DType::f32, call.shape.without_last(1));
      call.problem.lse = call.like_lse(lse->view);
    }
    if (element_count(result.view.sizes) == 0) return;

    auto& step = plan.add(&Backend::attention, call.problem);
    list_inputs(step, step.problem);
    step.writes(result, step.problem.out);
    if (lse) step.writes_apart(*lse, *step.problem.lse);
  };
  return Planner::make("attention", context, describe, Quantized::allowed);
}

Dims attention_shape(const TensorView& q, const TensorView& k, const TensorView& v,
                     const AttentionOptions& options) {
  Arguments check("attention", Quantized::allowed);
  return AttentionCall(check, q, k, v, options).shape.sizes();
}

void attention(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
               const AttentionOptions& options, Context& context) {
  plan_attention(q, k, v, options, out, false, context).run(context);
}

}  // namespace tilewright
