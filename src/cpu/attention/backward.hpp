// The contract between the backward driver and its kernel.
#pragma once

#include "cpu/attention/kernels.hpp"

TW_TARGET_BEGIN

// Larger blocks leave the L2 cache; smaller ones convert K and V more often.
inline constexpr int64_t kBackwardQueries = 144;

// Some queries of one K/V head, against the key blocks whose number is `phase` modulo `period`.
struct BackwardBlock {
  int64_t entry;
  int64_t kv_head;
  Range queries;
  int64_t phase;
  int64_t period;
};

int64_t backward_scratch_bytes(const AttentionProblem& problem);

// Adds the block's share to the gradients, which must have dense rows.
void add_block_gradients(const AttentionBackwardProblem& problem, const BackwardBlock& block,
                         std::byte* scratch);

TW_TARGET_END
