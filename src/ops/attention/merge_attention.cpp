#include "ops/attention/plans.hpp"
#include "ops/attention/problem.hpp"
#include "ops/planner.hpp"

namespace tilewright {
namespace {

struct MergeWithParts : MergeProblem {
  std::vector<TensorView> out_parts, lse_parts;
};

}  // namespace

Plan plan_merge_attention(std::span<const TensorView> outs, std::span<const TensorView> lses,
                          const Out& out, const Out& lse, const Context& context) {
  return Planner::make("merge_attention", context, [&](Planner& plan) {
    if (outs.empty() || outs.size() != lses.size()) {
      plan.fail("outs and lses must be equally long and not empty, got ", outs.size(), " and ",
                lses.size());
    }
    const TensorView& first = outs.front();
    plan.input("outs", first);
    plan.floating("outs", first);
    if (first.rank() == 0 || first.sizes[first.rank() - 1] > kMaxHeadSize) {
      plan.fail("outs must be [..., dv] with dv at most ", kMaxHeadSize, ", got ", first.sizes);
    }
    const Result merged = plan.result("out", out, first.dtype, first);
    const Result sums = plan.result("lse", lse, DType::f32, Shape(first).without_last(1));
    const auto check_part = [&](std::string_view name, const TensorView& part, const Result& like) {
      plan.input(name, part);
      plan.dtype(name, part, like.view.dtype);
      plan.sizes(name, part, like.view.sizes);
    };
    for (const TensorView& part : outs) check_part("outs", part, merged);
    for (const TensorView& part : lses) check_part("lses", part, sums);
    if (element_count(sums.view.sizes) == 0) return;

    auto& step =
        plan.add(&Backend::merge_attention, MergeWithParts{{{}, {}, merged.view, sums.view},
                                                           {outs.begin(), outs.end()},
                                                           {lses.begin(), lses.end()}});
    MergeWithParts& problem = step.problem;
    problem.outs = problem.out_parts;
    problem.lses = problem.lse_parts;
    for (TensorView& part : problem.out_parts) step.reads_in_place("outs", part);
    for (TensorView& part : problem.lse_parts) step.reads_in_place("lses", part);
    step.writes(merged, problem.out);
    step.writes(sums, problem.lse);
  });
}

void merge_attention(std::span<const TensorView> outs, std::span<const TensorView> lses,
                     const TensorView& out, const TensorView& lse, Context& context) {
  plan_merge_attention(outs, lses, out, lse, context).run(context);
}

}  // namespace tilewright
