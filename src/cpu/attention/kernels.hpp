// What the files of this folder offer one another.
#pragma once

#include <span>

#include "cpu/attention/block.hpp"
#include "cpu/simd/simd.hpp"
#include "tilewright/context.hpp"

TW_TARGET_BEGIN

extern const BlockKernel kDecodeKernel;
extern const BlockKernel kPrefillKernel;
extern const BlockKernel kPrefillBf16Kernel;

// Solves a problem, giving each sequence to the kernel that `choose` picks for its query count.
using KernelChoice = const BlockKernel& (*)(const AttentionProblem&, int64_t queries);
void run_attention(const AttentionProblem& problem, Context& context, KernelChoice choose);

// Whether the weighted sums of the first `count` queries are all finite.
bool all_finite(SoftmaxStates states, int64_t count, int64_t dv);

// Merges the splits of a block's queries, `split_stride` queries apart, adds the sinks, and writes
// the results.
void finish_queries(const Sequence& sequence, const Block& block, SoftmaxStates states,
                    int64_t splits, int64_t split_stride);

void merge_attention(const MergeProblem& problem, Context& context);

TW_TARGET_END
