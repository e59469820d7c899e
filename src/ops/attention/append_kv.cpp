#include "ops/attention/batching.hpp"
#include "tilewright/attention.hpp"

namespace tilewright {

void append_kv(const TensorView& k, const TensorView& v, const TensorView& k_pages,
               const TensorView& v_pages, const TensorView& page_table,
               const TensorView& kv_lengths, const std::optional<TensorView>& q_offsets,
               Context& context) {
  Arguments check("append_kv", Quantized::allowed);
  const AttentionOptions options{
      .kv_lengths = kv_lengths, .q_offsets = q_offsets, .page_table = page_table};
  AppendProblem problem;
  read_batching(check, options, problem);
  read_lengths(check, options, problem);

  const auto read = [&](int which, std::string_view name, const TensorView& source,
                        std::string_view cache_name, const TensorView& cache) {
    check.input(name, source);
    check.output(cache_name, cache, cache.dtype, cache.sizes);
    check.narrow_or_quantized(name, source);
    check.narrow_or_quantized(cache_name, cache);
    const TensorView pages = arrange_keys(check, cache_name, cache, problem);
    const TensorView rows = arrange_rows(check, name, source, problem);
    if (which == 0 && rows.rank() >= 3) problem.rows = rows.sizes[rows.rank() - 2];
    const Dims expected =
        append(q_offsets ? Dims{} : problem.batch, {pages.sizes[1], problem.rows});
    if (drop_last(rows.sizes, 1) != expected || row_length(rows) != row_length(pages)) {
      check.fail(name, " must be ", q_offsets ? "[tokens, kv_heads" : "[sequences, kv_heads, rows",
                 ", d] for ", problem.batch[0], " sequences of ", problem.rows, " rows, ",
                 pages.sizes[1], " heads and d = ", row_length(pages), ", got ", source.sizes);
    }
    if (may_overlap(cache, k) || may_overlap(cache, v) || overlaps_batching(cache, problem) ||
        may_overlap(k_pages, v_pages)) {
      check.fail(cache_name, " must not overlap another argument");
    }
    problem.sources[which] = broadcast_to(
        rows, {problem.batch[0], pages.sizes[1], problem.rows, rows.sizes[rows.rank() - 1]});
    problem.caches[which] = pages;
  };
  check.input("v", v);
  check.input("v_pages", v_pages);
  read(0, "k", k, "k_pages", k_pages);
  read(1, "v", v, "v_pages", v_pages);
  read_pages(check, problem.caches[0], problem.caches[1], problem);
  check.backend().append_kv.run(problem, context);
}

}  // namespace tilewright
