#include "cpu/attention/placement.hpp"

#include "core/text.hpp"
#include "core/view.hpp"

namespace tilewright::cpu {
namespace {

int64_t read_index(const std::byte* address, DType dtype) {
  return dtype == DType::i32 ? read_as<std::int32_t>(address) : read_as<int64_t>(address);
}

int64_t index_at(const TensorView& view, const Dims& at) {
  return read_index(address_of(view, at), view.dtype);
}

Range span_of(const std::optional<TensorView>& offsets, int64_t entry, int64_t padded_size) {
  if (!offsets) return {0, padded_size};
  return {index_at(*offsets, {entry}), index_at(*offsets, {entry + 1})};
}

void check_offsets(std::string_view op, std::string_view name, const TensorView& offsets,
                   int64_t tokens) {
  int64_t previous = 0;
  for (int64_t entry = 0; entry < offsets.sizes[0]; ++entry) {
    const int64_t offset = index_at(offsets, {entry});
    if (offset < previous || offset > tokens) {
      fail<ValueError>(op, name, " must rise from 0 to at most ", tokens, ", got ", offset, " at ",
                       entry);
    }
    previous = offset;
  }
}

void check_pages(std::string_view op, const Batching& batching, const TensorView& table,
                 int64_t entry, int64_t keys) {
  const std::byte* row = address_of(table, {entry});
  const int64_t stride = table.strides[1] * size_of(table.dtype);
  const int64_t pages_in_use = ceil_div(keys, batching.page_size);
  for (int64_t slot = 0; slot < pages_in_use; ++slot) {
    const int64_t page = read_index(row + slot * stride, table.dtype);
    if (page < 0 || page >= batching.pages) {
      fail<IndexError>(op, "page_table must be 0 to ", batching.pages - 1, ", got ", page, " at ",
                       Dims{entry, slot});
    }
  }
}

}  // namespace

Placement::Placement(const Batching& batching, int64_t entry)
    : batching_(batching), at_(unravel(entry, batching.batch)) {
  const Range own_rows = span_of(batching.q_offsets, entry, batching.rows);
  const Range own_keys = span_of(batching.kv_offsets, entry, batching.keys);
  first_row_ = own_rows.begin;
  first_key_ = own_keys.begin;
  rows = own_rows.size();
  keys = batching.kv_lengths ? index_at(*batching.kv_lengths, at_) : own_keys.size();
}

Operand Placement::part_of(const TensorView& view, const Dims& at, int64_t first_row) {
  // An empty tensor may have no storage, and then no address may be formed from it.
  const int64_t size = view.storage != nullptr ? size_of(view.dtype) : 0;
  const int heads = at.size();
  const int64_t row_stride = view.strides[heads + 1] * size;
  const Plane first_head{address_of(view, at) + first_row * row_stride, row_stride,
                         view.strides[heads + 2] * size};
  return {{first_head, view.dtype}, view.strides[heads] * size, view.strides[0] * size};
}

Operand Placement::in_keys(const TensorView& view) const {
  return batching_.page_table ? part_of(view, {0}, first_key_) : part_of(view, at_, first_key_);
}

void Placement::locate_keys(const Operand& operand, Range some, int64_t* offsets) const {
  const int64_t stride = operand.row_stride;
  const auto& table = batching_.page_table;
  if (!table) {
    int64_t offset = some.begin * stride;
    for (int64_t i = 0; i < some.size(); ++i, offset += stride) offsets[i] = offset;
    return;
  }
  const int64_t page_size = batching_.page_size;
  const int64_t table_stride = table->strides[1] * size_of(table->dtype);
  const std::byte* row = address_of(*table, at_);
  for (int64_t key = some.begin, slot = key / page_size; key < some.end; ++slot) {
    const int64_t page = read_index(row + slot * table_stride, table->dtype) * operand.page_stride;
    for (const int64_t end = std::min(some.end, (slot + 1) * page_size); key < end; ++key) {
      *offsets++ = page + (key - slot * page_size) * stride;
    }
  }
}

void check_batching(std::string_view op, const Batching& batching) {
  const auto& q_offsets = batching.q_offsets;
  if (has_equal_sequences(batching)) return;
  const int64_t entries = element_count(batching.batch);
  if (batching.kv_offsets) check_offsets(op, "kv_offsets", *batching.kv_offsets, batching.keys);
  if (q_offsets) {
    check_offsets(op, "q_offsets", *q_offsets, batching.rows);
    // A token outside every sequence would get no result.
    const Range covered{index_at(*q_offsets, {0}), index_at(*q_offsets, {entries})};
    if (covered.size() != batching.rows) {
      fail<ValueError>(op, "q_offsets must run from 0 to ", batching.rows, ", got ", covered.begin,
                       " to ", covered.end);
    }
  }
  for (int64_t entry = 0; entry < entries; ++entry) {
    const Placement placement(batching, entry);
    const int64_t room = span_of(batching.kv_offsets, entry, batching.keys).size();
    if (placement.keys < 0 || placement.keys > room) {
      fail<ValueError>(op, "kv_lengths must be 0 to ", room, ", got ", placement.keys, " at ",
                       unravel(entry, batching.batch));
    }
    if (placement.rows > batching.most_rows || placement.keys > batching.most_keys) {
      fail<ValueError>(op, "bias and mask must cover the ", placement.rows, " rows and ",
                       placement.keys, " keys of sequence ", entry);
    }
    if (batching.page_table) check_pages(op, batching, *batching.page_table, entry, placement.keys);
  }
}

}  // namespace tilewright::cpu
