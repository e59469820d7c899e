#include "ops/attention/batching.hpp"

namespace tilewright {
namespace {

TensorView unpack(const Arguments& check, std::string_view name, const TensorView& view) {
  if (view.rank() != 3) check.fail(name, " must be packed as [tokens, heads, d], got ", view.sizes);
  return transpose(view, 0, 1);
}

}  // namespace

void read_batching(Arguments& check, const AttentionOptions& options, Batching& batching) {
  const auto read = [&](std::string_view name, const std::optional<TensorView>& view, int rank) {
    if (!view) return view;
    check.input(name, *view);
    check.index_dtype(name, *view);
    const int64_t extra = rank == 1 ? 1 : 0;
    if (view->rank() != rank || view->sizes[0] < extra) {
      check.fail(name, " must be ", rank == 1 ? "[sequences + 1]" : "[sequences, pages]", ", got ",
                 view->sizes);
    }
    const int64_t sequences = view->sizes[0] - extra;
    if (batching.batch.size() == 1 && batching.batch[0] != sequences) {
      check.fail(name, " must describe ", batching.batch[0], " sequences, got ", sequences);
    }
    batching.batch = {sequences};
    return view;
  };
  batching.q_offsets = read("q_offsets", options.q_offsets, 1);
  batching.kv_offsets = read("kv_offsets", options.kv_offsets, 1);
  batching.page_table = read("page_table", options.page_table, 2);
  if (options.page_table && options.kv_offsets) {
    check.fail("k and v must be packed or paged, got both kv_offsets and page_table");
  }
  if (options.page_table && !options.kv_lengths) check.fail("page_table needs kv_lengths");
}

void read_lengths(Arguments& check, const AttentionOptions& options, Batching& batching) {
  if (!options.kv_lengths) return;
  check.index_dtype("kv_lengths", *options.kv_lengths);
  // With no batch dimension there is one entry, and its length may come as [1].
  const bool lone = batching.batch.size() == 0;
  batching.kv_lengths =
      check.broadcast("kv_lengths", *options.kv_lengths, lone ? Dims{1} : batching.batch);
}

TensorView arrange_rows(const Arguments& check, std::string_view name, const TensorView& view,
                        const Batching& batching) {
  return batching.q_offsets ? unpack(check, name, view) : view;
}

TensorView arrange_keys(const Arguments& check, std::string_view name, const TensorView& view,
                        const Batching& batching) {
  if (!batching.page_table) return batching.kv_offsets ? unpack(check, name, view) : view;
  if (view.rank() != 4 || view.sizes[1] == 0) {
    check.fail(name, " must be [pages, page_size, kv_heads, d] with a page_size above 0, got ",
               view.sizes);
  }
  return transpose(view, 1, 2);
}

void read_pages(const Arguments& check, const TensorView& k, const TensorView& v,
                Batching& batching) {
  batching.pages = k.sizes[0];
  batching.page_size = k.sizes[2];
  if (v.sizes[0] != batching.pages || v.sizes[2] != batching.page_size) {
    check.fail("v must have k's ", batching.pages, " pages of ", batching.page_size, " keys, got ",
               v.sizes[0], " of ", v.sizes[2]);
  }
  const Dims slots{batching.page_table->sizes[1], batching.page_size};
  check.shape("a sequence's pages", slots);
  batching.keys = element_count(slots);
}

void list_batching(Step& step, Batching& batching) {
  step.reads("q_offsets", batching.q_offsets);
  step.reads("kv_offsets", batching.kv_offsets);
  step.reads("kv_lengths", batching.kv_lengths);
  step.reads("page_table", batching.page_table);
}

}  // namespace tilewright
