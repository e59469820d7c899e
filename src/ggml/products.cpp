// MUL_MAT and MUL_MAT_ID. In both, the first source holds the weights and the second holds x.

#include <cstring>
#include <memory>
#include <vector>

#include "core/element.hpp"
#include "core/view.hpp"
#include "ggml/claims.hpp"
#include "ggml/tensors.hpp"
#include "ggml/weights.hpp"
#include "ops/matmul/plans.hpp"

namespace tilewright::ggml {
namespace {

Claim claim_plan(Plan plan) {
  if (plan.refusal()) return Claim::refused(plan.refusal()->message);
  return {
      [kept = std::make_shared<Plan>(std::move(plan))](Context& context) { kept->run(context); }};
}

const char* why_not_a_product(const ggml_tensor& node, int sources) {
  if (node.src[1]->type != GGML_TYPE_F32) return "the activations are not f32";
  // The first and fourth parameters are precisions. Sums are float32 here, and x is rounded where
  // ggml's CPU rounds it. The second says that the weights are a Hadamard matrix.
  if (node.op_params[1] != 0) return "ggml has a faster way for these weights";
  if (node.op_params[2] != 0 || has_unknown_options(node, sources, 4)) return "an unknown option";
  return weights_of(*node.src[0], 4) ? nullptr : "the packed weights are cut or incomplete";
}

// ggml repeats each of the weights' matrices for a run of x's, as grouped heads need.
// [a, b, m, k] becomes [weights' a, run, weights' b, run, m, k].
TensorView in_runs(const TensorView& whole, const Dims& weights) {
  TensorView split = whole;
  split.sizes = split.strides = {};
  for (const int axis : {0, 1}) {
    const int64_t run = whole.sizes[axis] / weights[axis];
    split.sizes = append(split.sizes, {weights[axis], run});
    split.strides = append(split.strides, {run * whole.strides[axis], whole.strides[axis]});
  }
  split.sizes = append(split.sizes, {whole.sizes[2], whole.sizes[3]});
  split.strides = append(split.strides, {whole.strides[2], whole.strides[3]});
  return split;
}

// An expert numbered -1 gives a row of zeros.
void multiply_experts(const TensorView& x, const Weights& weights, const TensorView& ids,
                      const TensorView& out, Context& context) {
  std::vector<std::int32_t> experts;
  std::vector<std::byte*> skipped;
  for (int64_t token = 0; token < ids.sizes[0]; ++token) {
    for (int64_t choice = 0; choice < ids.sizes[1]; ++choice) {
      const auto expert = read_as<std::int32_t>(address_of(ids, {token, choice}));
      if (expert == -1) skipped.push_back(address_of(out, {token, choice}));
      // Any expert will do for it, and the one before is read anyway.
      experts.push_back(expert != -1 ? expert : experts.empty() ? 0 : experts.back());
    }
  }
  linear_experts(x, weights, view(experts.data(), ids.sizes), out, context);
  for (std::byte* row : skipped) std::memset(row, 0, out.sizes[2] * sizeof(float));
}

}  // namespace

Claim claim_product(const ggml_tensor& node, const Context& context) {
  if (const char* reason = why_not_a_product(node, 2)) return Claim::refused(reason);
  const ggml_tensor& matrices = *node.src[0];
  TensorView x = *view_of(*node.src[1]);
  TensorView out = *view_of(node);
  if (matrices.ne[2] == 1 && matrices.ne[3] == 1) {
    return claim_plan(plan_linear(x, *weights_of(matrices, 2), {}, {}, out, context));
  }
  if (matrices.ne[2] == 0 || matrices.ne[3] == 0) return Claim::refused("it is empty");
  Weights weights = *weights_of(matrices, 4);
  x = in_runs(x, weights.view.sizes);
  out = in_runs(out, weights.view.sizes);
  weights.view = unsqueeze(unsqueeze(weights.view, 2), 1);
  return claim_plan(plan_batched_linear(x, weights, out, context));
}

Claim claim_experts(const ggml_tensor& node, const Context& context) {
  if (const char* reason = why_not_a_product(node, 3)) return Claim::refused(reason);
  const Weights weights = *weights_of(*node.src[0], 3);
  const TensorView ids = *view_of(*node.src[2], 2);
  const TensorView out = *view_of(node, 3);
  TensorView x = *view_of(*node.src[1], 3);
  if (x.sizes[1] == 1) x = select(x, 1, 0);
  const Plan plan = plan_linear_experts(x, weights, ids, out, context);
  if (plan.refusal()) return Claim::refused(plan.refusal()->message);
  return {std::bind_front(multiply_experts, x, weights, ids, out)};
}

}  // namespace tilewright::ggml
