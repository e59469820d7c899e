#include "ops/planner.hpp"
#include "ops/rows/plans.hpp"
#include "ops/rows/problem.hpp"

namespace tilewright {
namespace {

using Kind = NormalizeProblem::Kind;
using NormalizeTable = KernelTable<NormalizeProblem> Backend::*;

void check_floats(Arguments& check, std::string_view name, const TensorView& view) {
  check.input(name, view);
  check.floating(name, view);
}

// Returns the length of the rows.
int64_t check_rows(Arguments& check, std::string_view name, const TensorView& view) {
  check_floats(check, name, view);
  if (view.rank() == 0) check.fail(name, " must have at least one dimension, got none");
  return row_length(view);
}

void add_normalize(Planner& plan, NormalizeTable table, const NormalizeProblem& problem,
                   const Result& result) {
  if (element_count(problem.x.sizes) == 0) return;
  auto& step = plan.add(table, problem);
  step.reads_in_place("x", step.problem.x, 0);
  step.reads("weight", step.problem.weight);
  step.reads("bias", step.problem.bias);
  step.writes(result, step.problem.out);
}

void describe_norm(Planner& plan, Kind kind, NormalizeTable table, const TensorView& x,
                   const std::optional<TensorView>& weight, const std::optional<TensorView>& bias,
                   double eps, const Out& out) {
  const int64_t length = check_rows(plan, "x", x);
  const auto check_vector = [&](std::string_view name, const std::optional<TensorView>& vector) {
    if (!vector) return;
    check_floats(plan, name, *vector);
    plan.sizes(name, *vector, {length});
  };
  check_vector("weight", weight);
  check_vector("bias", bias);
  const bool is_in_range = eps >= 0 && eps <= std::numeric_limits<float>::max();
  if (!is_in_range) plan.fail("eps must be finite in float32 and not negative, got ", eps);
  const Result result = plan.result_like("out", out, x);
  add_normalize(plan, table, {kind, x, result.view, weight, bias, static_cast<float>(eps)}, result);
}

void describe_softmax(Planner& plan, Kind kind, NormalizeTable table, const TensorView& x,
                      int64_t dim, const Out& out) {
  check_floats(plan, "x", x);
  const int rank = std::max(x.rank(), 1);
  const int axis = plan.axis(dim, rank);
  const auto rows_last = [&](const TensorView& view) {
    return view.rank() == 0 ? unsqueeze(view, 0) : transpose(view, axis, rank - 1);
  };
  const Result result = plan.result_like("out", out, x);
  add_normalize(plan, table, {kind, rows_last(x), rows_last(result.view)}, result);
}

}  // namespace

Plan plan_rms_norm(const TensorView& x, const std::optional<TensorView>& weight, double eps,
                   const Out& out, const Context& context) {
  return Planner::make("rms_norm", context, [&](Planner& plan) {
    describe_norm(plan, Kind::rms_norm, &Backend::rms_norm, x, weight, std::nullopt, eps, out);
  });
}

Plan plan_layer_norm(const TensorView& x, const std::optional<TensorView>& weight,
                     const std::optional<TensorView>& bias, double eps, const Out& out,
                     const Context& context) {
  return Planner::make("layer_norm", context, [&](Planner& plan) {
    describe_norm(plan, Kind::layer_norm, &Backend::layer_norm, x, weight, bias, eps, out);
  });
}

Plan plan_softmax(const TensorView& x, int64_t dim, const Out& out, const Context& context) {
  return Planner::make("softmax", context, [&](Planner& plan) {
    describe_softmax(plan, Kind::softmax, &Backend::softmax, x, dim, out);
  });
}

Plan plan_log_softmax(const TensorView& x, int64_t dim, const Out& out, const Context& context) {
  return Planner::make("log_softmax", context, [&](Planner& plan) {
    describe_softmax(plan, Kind::log_softmax, &Backend::log_softmax, x, dim, out);
  });
}

Plan plan_rope(const TensorView& x, const TensorView& cos, const TensorView& sin, bool interleaved,
               const Out& out, const Context& context) {
  return Planner::make("rope", context, [&](Planner& plan) {
    const int64_t length = check_rows(plan, "x", x);
    const int64_t cosines = check_rows(plan, "cos", cos);
    const int64_t sines = check_rows(plan, "sin", sin);
    const int64_t pairs = cosines == 1 ? sines : cosines;
    if (2 * pairs > length) {
      plan.fail("cos and sin must have one value for each pair, so at most ", length / 2,
                " in a row for x ", x.sizes, ", got ", pairs);
    }
    const Dims angles = append(drop_last(x.sizes, 1), {pairs});
    const TensorView all_cos = plan.broadcast("cos", cos, angles);
    const TensorView all_sin = plan.broadcast("sin", sin, angles);
    const Result result = plan.result_like("out", out, x);
    if (element_count(x.sizes) == 0) return;
    auto& step =
        plan.add(&Backend::rope, RopeProblem{x, result.view, all_cos, all_sin, interleaved});
    step.reads_in_place("x", step.problem.x, 0);
    step.reads("cos", step.problem.cos, 1);
    step.reads("sin", step.problem.sin, 2);
    step.writes(result, step.problem.out);
  });
}

void rms_norm(const TensorView& x, const std::optional<TensorView>& weight, double eps,
              const TensorView& out, Context& context) {
  plan_rms_norm(x, weight, eps, out, context).run(context);
}

void layer_norm(const TensorView& x, const std::optional<TensorView>& weight,
                const std::optional<TensorView>& bias, double eps, const TensorView& out,
                Context& context) {
  plan_layer_norm(x, weight, bias, eps, out, context).run(context);
}

void softmax(const TensorView& x, int64_t dim, const TensorView& out, Context& context) {
  plan_softmax(x, dim, out, context).run(context);
}

void log_softmax(const TensorView& x, int64_t dim, const TensorView& out, Context& context) {
  plan_log_softmax(x, dim, out, context).run(context);
}

void rope(const TensorView& x, const TensorView& cos, const TensorView& sin, bool interleaved,
          const TensorView& out, Context& context) {
  plan_rope(x, cos, sin, interleaved, out, context).run(context);
}

}  // namespace tilewright
