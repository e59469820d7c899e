#pragma once

#include "cpu/tile/transfer.hpp"
#include "ops/elementwise_problem.hpp"

TW_TARGET_BEGIN

// Both take problems whose outputs overlap inputs exactly or not at all.

// Runs any program, one instruction at a time over strips that stay in the L1 cache.
void run_strips(const ElementwiseProblem& problem, Context& context);

// Runs ((a ∘ b) ∘ c) ∘ ..., where each ∘ is +, - or ·, in registers.
void run_chain(const ElementwiseProblem& problem, Context& context);
const char* refuse_chain(const ElementwiseProblem& problem);

// An output that was just read is in the cache already.
inline Stores stores_for(const ElementwiseProblem& problem, const Tiling& tiling) {
  return tiling.should_stream() && !problem.in_place ? Stores::streaming : Stores::cached;
}

TW_TARGET_END
