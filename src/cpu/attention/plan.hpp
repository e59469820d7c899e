// Cuts one sequence into blocks.
#pragma once

#include "cpu/attention/block.hpp"

namespace tilewright::cpu {

// How keys are split decides the rounding, so that depends on the sequence's own shape alone.
// How heads and queries are cut changes no bit, and follows the number of threads.
struct SequencePlan {
  const BlockKernel* kernel;
  int64_t kv_heads, heads_per_block;
  int64_t queries, queries_per_block;
  Range keys;
  int64_t keys_per_split, splits;

  int64_t head_blocks() const { return ceil_div(kv_heads, heads_per_block); }
  int64_t query_blocks() const { return ceil_div(queries, queries_per_block); }
  int64_t block_count() const { return head_blocks() * query_blocks() * splits; }
  int64_t split_of(int64_t index) const { return index % splits; }

  // Within a head, the last queries come first: under a causal mask they have the most work.
  Block block(int64_t index) const;
};

// `wanted_blocks` is this sequence's share of the blocks that would keep all threads busy.
SequencePlan plan_sequence(const Sequence& sequence, const BlockKernel& kernel,
                           int64_t wanted_blocks);

// Rough times on one core, of one sequence and of all.
double estimate_nanoseconds(const AttentionProblem& problem, int64_t rows, int64_t keys);
double estimate_nanoseconds(const AttentionProblem& problem);

}  // namespace tilewright::cpu
