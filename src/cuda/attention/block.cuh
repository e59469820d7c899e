// One block's share of an attention job: its sequence, its queries and its keys.
#pragma once

#include "cuda/tile/walk.cuh"

namespace tilewright::cuda {

using gpu::AttentionJob;
using gpu::Operand;

inline constexpr int kAttentionWarps = 4;
inline constexpr int kAttentionThreads = kAttentionWarps * kWarp;

struct Query {
  int head;
  int row;
};

struct KeyRange {
  int begin;
  int end;
};

// It lies at the start of shared memory, which spares every thread its registers.
struct alignas(16) Block {
  // Where this sequence starts in each operand; for k and v, at this block's head.
  Address q, k, v, out, lse, mask, alibi_slopes, sinks, biases[2], page_table;
  int64_t first_position;
  int64_t first_state;
  int rows, keys, group;
  int kv_head, split;
  int first_query, queries;  // There are none if the block has no work.
  KeyRange own_keys;

  TW_DEVICE Query query(int number) const {
    number += first_query;
    return {kv_head * group + number % group, number / group};
  }

  TW_DEVICE KeyRange keys_seen(const AttentionJob& job, int row) const {
    const auto limited = [this](int64_t key) {
      return static_cast<int>(key < 0 ? 0 : key > keys ? keys : key);
    };
    return {limited(first_position + row - job.left),
            limited(first_position + row + job.right + 1)};
  }

  // The row of k or v, given its start here. It is zero if the page does not exist.
  TW_DEVICE Address key_row(const AttentionJob& job, const Operand& operand, Address start,
                            int key) const {
    if (job.page_table.data == 0) return start + key * operand.row_stride;
    const auto slot = static_cast<int>(divide(key, job.page_divisor));
    const int64_t page =
        load_index(page_table + slot * job.page_table.column_stride, job.page_table.dtype);
    if (page < 0 || page >= job.pages) {
      report(job.fault, gpu::Fault::Kind::page, page, job.pages);
      return 0;
    }
    return start + page * operand.page_stride + (key - slot * job.page_size) * operand.row_stride;
  }
};

TW_DEVICE Address row_of(const Operand& operand, Address start, Query query) {
  return start + query.head * operand.head_stride + query.row * operand.row_stride;
}

TW_DEVICE int64_t offset_at(const Operand& offsets, int64_t entry) {
  return load_index(offsets.data + entry * offsets.batch_strides[0], offsets.dtype);
}

// The part of `total` tokens that a sequence has. It is empty if the offsets are wrong.
TW_DEVICE Range span_of(const AttentionJob& job, const Operand& offsets, int64_t entry,
                        int64_t total) {
  if (offsets.data == 0) return {0, total};
  const Range span{offset_at(offsets, entry), offset_at(offsets, entry + 1)};
  if (span.begin >= 0 && span.begin <= span.end && span.end <= total) return span;
  report(job.fault, gpu::Fault::Kind::offsets, span.begin < 0 ? span.begin : span.end, total);
  return {0, 0};
}

// Packed sequence i starts at this tile.
TW_DEVICE int64_t first_tile(const AttentionJob& job, int64_t entry, int group) {
  const int64_t offset = offset_at(job.q_offsets, entry);
  return (offset < 0 || offset > job.rows ? 0 : static_cast<int>(offset) * group / job.tile) +
         entry;
}

// Splits are cut at multiples of `key_step`.
TW_OUT_OF_LINE void find_block(const AttentionJob& job, int key_step, Block& block) {
  const auto tiles = static_cast<uint32_t>(job.tiles);
  block.group = job.heads / job.kv_heads;
  block.split = static_cast<int>(blockIdx.x % job.splits);
  // The last queries come first: under a causal mask they have the most work.
  int64_t tile = tiles - 1 - blockIdx.x / job.splits % tiles;
  block.kv_head = static_cast<int>(blockIdx.x / job.splits / tiles % job.kv_heads);
  uint32_t entry = blockIdx.x / job.splits / tiles / job.kv_heads;
  if (job.q_offsets.data != 0) {
    for (auto end = static_cast<uint32_t>(job.entries); entry + 1 < end;) {
      const uint32_t middle = (entry + end) / 2;
      (first_tile(job, middle, block.group) <= tile ? entry : end) = middle;
    }
    tile -= first_tile(job, entry, block.group);
  }

  uint32_t coordinates[gpu::kMaxBatchRank];
  uint32_t rest = entry;
  TW_UNROLL
  for (int axis = gpu::kMaxBatchRank - 1; axis >= 0; --axis) {
    coordinates[axis] = rest % static_cast<uint32_t>(job.batch[axis]);
    rest /= static_cast<uint32_t>(job.batch[axis]);
  }
  const auto start_of = [&](const Operand& operand, int64_t first_row = 0) {
    Address address = operand.data + first_row * operand.row_stride;
    TW_UNROLL
    for (int axis = 0; axis < gpu::kMaxBatchRank; ++axis)
      address += coordinates[axis] * operand.batch_strides[axis];
    return address;
  };

  const Range rows = span_of(job, job.q_offsets, entry, job.rows);
  const Range room = span_of(job, job.kv_offsets, entry, job.keys);
  const int64_t most_keys =
      room.end - room.begin < job.most_keys ? room.end - room.begin : job.most_keys;
  const int64_t keys = job.kv_lengths.data != 0
                           ? load_index(start_of(job.kv_lengths), job.kv_lengths.dtype)
                           : room.end - room.begin;
  block.rows = static_cast<int>(rows.end - rows.begin);
  block.queries = 0;
  if (keys < 0 || keys > most_keys)
    return report(job.fault, gpu::Fault::Kind::length, keys, most_keys);
  if (block.rows > job.most_rows)
    return report(job.fault, gpu::Fault::Kind::length, block.rows, job.most_rows);
  const int64_t left = int64_t{block.rows} * block.group - tile * job.tile;
  if (tile < 0 || left <= 0) return;

  block.keys = static_cast<int>(keys);
  block.first_query = static_cast<int>(tile * job.tile);
  block.queries = left < job.tile ? static_cast<int>(left) : job.tile;
  block.first_position = job.has_first_position != 0 ? job.first_position : keys - block.rows;
  block.first_state = (job.q_offsets.data != 0 ? rows.begin : entry * job.rows) * job.heads;
  block.q = start_of(job.q, rows.begin);
  block.k = start_of(job.k, room.begin) + block.kv_head * job.k.head_stride;
  block.v = start_of(job.v, room.begin) + block.kv_head * job.v.head_stride;
  block.out = start_of(job.out, rows.begin);
  block.lse = start_of(job.lse, rows.begin);
  block.mask = start_of(job.mask);
  block.alibi_slopes = start_of(job.alibi_slopes);
  block.sinks = start_of(job.sinks);
  block.biases[0] = start_of(job.biases[0]);
  block.biases[1] = start_of(job.biases[1]);
  block.page_table = start_of(job.page_table);

  const int begin = block.keys_seen(job, block.query(0).row).begin;
  const int end = block.keys_seen(job, block.query(block.queries - 1).row).end;
  const auto share =
      static_cast<int>(round_up(ceil_div(end > begin ? end - begin : 0, job.splits), key_step));
  const int first = begin + block.split * share;
  block.own_keys = {first, first + share < end ? first + share : end};
}

// Every thread calls it first.
TW_DEVICE const Block& start_block(const AttentionJob& job, int key_step = 1) {
  auto& block = *reinterpret_cast<Block*>(shared_memory());
  if (threadIdx.x == 0) find_block(job, key_step, block);
  // The search for a sequence trusts the offsets to rise, and may pass over one that does not.
  if (blockIdx.x == 0 && job.q_offsets.data != 0) {
    for (int64_t entry = threadIdx.x; entry < job.entries; entry += blockDim.x) {
      const Range span = span_of(job, job.q_offsets, entry, job.rows);
      if (entry == 0 && span.begin != 0)
        report(job.fault, gpu::Fault::Kind::offsets, span.begin, job.rows);
      if (entry + 1 == job.entries && span.end != job.rows) {
        report(job.fault, gpu::Fault::Kind::offsets, span.end, job.rows);
      }
    }
  }
  __syncthreads();
  return block;
}

// What follows starts on the first bank.
inline constexpr int64_t kBlockBytes = round_up(sizeof(Block), 128);
TW_DEVICE std::byte* shared_after_block() { return shared_memory() + kBlockBytes; }

}  // namespace tilewright::cuda
