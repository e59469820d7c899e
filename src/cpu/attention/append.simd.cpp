// Writes new keys and values into a paged cache.

#include "core/text.hpp"
#include "core/view.hpp"
#include "cpu/attention/kernels.hpp"
#include "cpu/threads/parallel.hpp"
#include "cpu/tile/rows.hpp"

TW_TARGET_BEGIN
namespace {

void append_head(const AppendProblem& problem, int64_t which, int64_t head) {
  const int64_t length = row_length(problem.caches[which]);
  for (int64_t entry = 0; entry < problem.batch[0]; ++entry) {
    const Placement placement(problem, entry);
    const Operand source = placement.in_rows(problem.sources[which]);
    const Operand cache = placement.in_keys(problem.caches[which]);
    for (int64_t row = 0; row < placement.rows; ++row) {
      const int64_t key = placement.keys - placement.rows + row;
      int64_t offset = 0;
      placement.locate_keys(cache, {key, key + 1}, &offset);
      convert_row({{source.row({head, row}), 0, source.column_stride}, source.dtype},
                  {{cache.row({head, 0}) + offset, 0, cache.column_stride}, cache.dtype}, length);
    }
  }
}

}  // namespace

void append_kv(const AppendProblem& problem, Context& context) {
  check_batching("append_kv", problem);
  double tokens = 0;
  for (int64_t entry = 0; entry < problem.batch[0]; ++entry) {
    const Placement placement(problem, entry);
    if (placement.keys < placement.rows) {
      fail<ValueError>("append_kv", "kv_lengths must count the ", placement.rows,
                       " new keys of sequence ", entry, ", got ", placement.keys);
    }
    tokens += static_cast<double>(placement.rows);
  }
  // A head is one task, so that the last of two writes to a slot wins.
  const int64_t k_heads = problem.caches[0].sizes[1];
  const int64_t heads = k_heads + problem.caches[1].sizes[1];
  const int workers = workers_for(context, 50 * tokens * static_cast<double>(heads));
  run_tasks(context, workers, heads, [&](int64_t head, int) {
    head < k_heads ? append_head(problem, 0, head) : append_head(problem, 1, head - k_heads);
  });
}

TW_TARGET_END
