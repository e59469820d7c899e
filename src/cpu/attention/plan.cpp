#include "cpu/attention/plan.hpp"

#include <cstdlib>

#include "core/view.hpp"

namespace tilewright::cpu {
namespace {

// Keys are split until a sequence could occupy this many threads, counting one for each head and
// each run of kQueriesPerThread queries.
constexpr int64_t kThreadsToFill = 64;
constexpr int64_t kQueriesPerThread = 16;
constexpr int64_t kSplitStep = 128;

// The step that cuts `count` into `pieces` or so, as evenly as multiples of `multiple` allow.
int64_t even_step(int64_t count, int64_t pieces, int64_t multiple) {
  return round_up(ceil_div(std::max<int64_t>(count, 1), pieces), multiple);
}

}  // namespace

Block SequencePlan::block(int64_t index) const {
  const int64_t unsplit = index / splits;
  return {piece({0, kv_heads}, heads_per_block, unsplit / query_blocks()),
          piece({0, queries}, queries_per_block, query_blocks() - 1 - unsplit % query_blocks()),
          piece(keys, keys_per_split, split_of(index))};
}

SequencePlan plan_sequence(const Sequence& sequence, const BlockKernel& kernel,
                           int64_t wanted_blocks) {
  SequencePlan plan{};
  plan.kernel = &kernel;
  plan.kv_heads = sequence.problem.kv_heads;
  plan.queries = sequence.query_count();
  plan.keys = sequence.keys_seen(0, sequence.rows - 1);

  const int64_t threads_filled = plan.kv_heads * ceil_div(plan.queries, kQueriesPerThread);
  const int64_t splits =
      std::min(kThreadsToFill / threads_filled, plan.keys.size() / kernel.min_split_keys);
  plan.keys_per_split = even_step(plan.keys.size(), std::max<int64_t>(splits, 1), kSplitStep);
  plan.splits = std::max<int64_t>(ceil_div(plan.keys.size(), plan.keys_per_split), 1);

  const int64_t wanted_per_split = ceil_div(wanted_blocks, plan.splits);
  int64_t query_blocks = ceil_div(plan.queries, kernel.max_queries);
  if (!kernel.spans_heads) {
    query_blocks = round_up(query_blocks, ceil_div(wanted_per_split, plan.kv_heads));
  }
  plan.queries_per_block = even_step(plan.queries, query_blocks, kernel.query_step);
  if (plan.query_blocks() < query_blocks && plan.queries_per_block > kernel.query_step) {
    plan.queries_per_block -= kernel.query_step;
  }

  // Where heads lie side by side, or share pages, a block takes several, in memory's order.
  // Short heads are bundled too, to spread the cost of starting a block.
  const Operand& k = sequence.k;
  const int64_t outer_stride = sequence.problem.page_table ? k.page_stride : k.row_stride;
  const bool side_by_side = std::abs(k.head_stride) < std::abs(outer_stride);
  plan.heads_per_block = 1;
  if (kernel.spans_heads && (side_by_side || plan.keys.size() <= kSplitStep)) {
    const int64_t most = std::max<int64_t>(kernel.max_queries / plan.queries, 1);
    const int64_t head_blocks = std::max(ceil_div(plan.kv_heads, most), wanted_per_split);
    plan.heads_per_block = even_step(plan.kv_heads, head_blocks, 1);
  }
  return plan;
}

double estimate_nanoseconds(const AttentionProblem& problem, int64_t rows, int64_t keys) {
  constexpr double kMultiplyAddsPerNanosecond = 30;
  constexpr double kQueriesWorthOneRead = 2;
  const double queries = static_cast<double>(rows * problem.group()) + kQueriesWorthOneRead;
  return static_cast<double>(problem.kv_heads) * queries * static_cast<double>(keys + 8) *
         static_cast<double>(problem.d + problem.dv + 16) / kMultiplyAddsPerNanosecond;
}

double estimate_nanoseconds(const AttentionProblem& problem) {
  const int64_t entries = element_count(problem.batch);
  if (has_equal_sequences(problem)) {
    return static_cast<double>(entries) * estimate_nanoseconds(problem, problem.rows, problem.keys);
  }
  double total = 0;
  for (int64_t entry = 0; entry < entries; ++entry) {
    const Placement placement(problem, entry);
    total += estimate_nanoseconds(problem, placement.rows, placement.keys);
  }
  return total;
}

}  // namespace tilewright::cpu
