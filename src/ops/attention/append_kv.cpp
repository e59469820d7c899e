#include "ops/attention/batching.hpp"
#include "ops/attention/plans.hpp"
#include "ops/planner.hpp"

namespace tilewright {
namespace {

// `which` is 0 for the keys, and 1 for the values.
void describe_append(Planner& plan, StepOf<AppendProblem>& step, int which,
                     const TensorView& source, const TensorView& cache) {
  const std::string_view name = which == 0 ? "k" : "v";
  const std::string_view cache_name = which == 0 ? "k_pages" : "v_pages";
  AppendProblem& problem = step.problem;
  plan.input(name, source);
  const Result result = plan.result_like(cache_name, cache, cache);
  plan.narrow_or_quantized(name, source);
  plan.narrow_or_quantized(cache_name, cache);
  const TensorView pages = arrange_keys(plan, cache_name, cache, problem);
  const TensorView rows = arrange_rows(plan, name, source, problem);
  if (which == 0 && rows.rank() >= 3) problem.rows = rows.sizes[rows.rank() - 2];
  const bool is_packed = problem.q_offsets.has_value();
  const Dims expected = append(is_packed ? Dims{} : problem.batch, {pages.sizes[1], problem.rows});
  if (drop_last(rows.sizes, 1) != expected || row_length(rows) != row_length(pages)) {
    plan.fail(name, " must be ", is_packed ? "[tokens, kv_heads" : "[sequences, kv_heads, rows",
              ", d] for ", problem.batch[0], " sequences of ", problem.rows, " rows, ",
              pages.sizes[1], " heads and d = ", row_length(pages), ", got ", source.sizes);
  }
  problem.sources[which] = broadcast_to(
      rows, {problem.batch[0], pages.sizes[1], problem.rows, rows.sizes[rows.rank() - 1]});
  problem.caches[which] = pages;
  step.reads(name, problem.sources[which]);
  step.writes_apart(result, problem.caches[which]);
}

}  // namespace

Plan plan_append_kv(const TensorView& k, const TensorView& v, const TensorView& k_pages,
                    const TensorView& v_pages, const TensorView& page_table,
                    const TensorView& kv_lengths, const std::optional<TensorView>& q_offsets,
                    const Context& context) {
  const auto describe = [&](Planner& plan) {
    const AttentionOptions options{
        .kv_lengths = kv_lengths, .q_offsets = q_offsets, .page_table = page_table};
    auto& step = plan.add(&Backend::append_kv, AppendProblem{});
    AppendProblem& problem = step.problem;
    read_batching(plan, options, problem);
    read_lengths(plan, options, problem);
    list_batching(step, problem);
    describe_append(plan, step, 0, k, k_pages);
    describe_append(plan, step, 1, v, v_pages);
    read_pages(plan, problem.caches[0], problem.caches[1], problem);
  };
  return Planner::make("append_kv", context, describe, Quantized::allowed);
}

void append_kv(const TensorView& k, const TensorView& v, const TensorView& k_pages,
               const TensorView& v_pages, const TensorView& page_table,
               const TensorView& kv_lengths, const std::optional<TensorView>& q_offsets,
               Context& context) {
  plan_append_kv(k, v, k_pages, v_pages, page_table, kv_lengths, q_offsets, context).run(context);
}

}  // namespace tilewright
