#include "tilewright/attention.hpp"

#include <tuple>

#include "ops/attention/call.hpp"
#include "tilewright/copy.hpp"

namespace tilewright {

Dims attention_shape(const TensorView& q, const TensorView& k, const TensorView& v,
                     const AttentionOptions& options) {
  return AttentionCall("attention", q, k, v, options).shape;
}

void attention(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
               const AttentionOptions& options, Context& context) {
  AttentionCall call("attention", q, k, v, options);
  AttentionProblem& problem = call.problem;
  call.check.output("out", out, q.dtype, call.shape);
  problem.out = call.like_rows(out);
  call.read_options(options);

  // Kernels read a row of q before they write its result, so out may be q itself.
  problem.out_overlaps_input = call.overlaps_keys_or_options(out) ||
                               (may_overlap(out, q) && !same_elements(problem.out, problem.q));
  if (const auto& lse = options.lse) {
    call.check.output("lse", *lse, DType::f32, drop_last(call.shape, 1));
    if (call.overlaps_keys_or_options(*lse) || may_overlap(*lse, q) || may_overlap(*lse, out)) {
      call.check.fail("lse must not overlap another argument");
    }
    problem.lse = call.like_lse(*lse);
  }
  const Backend& backend = call.check.backend();
  if (element_count(call.shape) > 0) backend.attention.run(problem, context);
}

void attention_backward(const TensorView& grad_out, const TensorView& q, const TensorView& k,
                        const TensorView& v, const TensorView& out,
                        const AttentionGradients& gradients, const AttentionOptions& options,
                        const std::optional<TensorView>& grad_lse, Context& context) {
  AttentionCall call("attention_backward", q, k, v, options);
  Arguments& check = call.check;
  call.read_options(options);
  if (!options.lse) check.fail("lse must be the forward call's, got none");

  std::vector<TensorView> others{q};
  const auto input = [&](std::string_view name, const TensorView& view, DType dtype, int dropped) {
    check.input(name, view);
    check.dtype(name, view, dtype);
    check.sizes(name, view, drop_last(call.shape, dropped));
    return others.emplace_back(view);
  };
  const auto output = [&](std::string_view name, const TensorView& view,
                          const std::optional<TensorView>& argument) {
    if (!argument) check.fail(name, " is wanted, but its argument is absent");
    check.floating(name, view);
    check.output(name, view, argument->dtype, argument->sizes);
    const auto overlaps = [&](const TensorView& other) { return may_overlap(view, other); };
    if (call.overlaps_keys_or_options(view) || std::ranges::any_of(others, overlaps)) {
      check.fail(name, " must not overlap another argument");
    }
    return others.emplace_back(view);
  };

  call.problem.out = call.like_rows(input("out", out, q.dtype, 0));
  call.problem.lse = call.like_lse(input("lse", *options.lse, DType::f32, 1));
  AttentionBackwardProblem problem{
      call.problem, call.like_rows(input("grad_out", grad_out, q.dtype, 0)), {}, {}};
  if (grad_lse) problem.grad_lse = call.like_lse(input("grad_lse", *grad_lse, DType::f32, 1));

  AttentionGradients& wanted = problem.gradients;
  if (gradients.q) wanted.q = call.like_rows(output("q's gradient", *gradients.q, q));
  if (gradients.k) wanted.k = call.like_keys(output("k's gradient", *gradients.k, k));
  if (gradients.v) wanted.v = call.like_keys(output("v's gradient", *gradients.v, v));
  for (std::size_t i = 0; i < wanted.biases.size(); ++i) {
    if (const auto& bias = gradients.biases[i]) {
      wanted.biases[i] =
          call.like_scores("bias", output("a bias's gradient", *bias, options.biases[i]));
    }
  }
  if (const auto& sinks = gradients.sinks) {
    wanted.sinks = call.like_heads("sinks", output("the sinks' gradient", *sinks, options.sinks));
  }

  const Backend& backend = check.backend();
  const bool has_rows = element_count(call.shape) > 0;
  if (has_rows) backend.attention_backward.run(problem, context);
  // Broadcast to an empty axis, a gradient has elements that no kernel sees.
  const auto given = all_of(gradients);
  const auto seen = all_of(wanted);
  const float zero = 0;
  for (std::size_t i = 0; i < given.size(); ++i) {
    const auto& [gradient, arranged] = std::tie(*given[i], *seen[i]);
    if (gradient && arranged && (!has_rows || element_count(arranged->sizes) == 0)) {
      copy(view(&zero, {}), *gradient, context);
    }
  }
}

}  // namespace tilewright
