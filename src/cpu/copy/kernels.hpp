// What the files of this folder offer one another.
#pragma once

#include "cpu/tile/transfer.hpp"
#include "ops/elementwise/problem.hpp"

TW_TARGET_BEGIN

void copy_blocks(const CopyProblem& problem, Context& context);

// Returns false, having done nothing, unless the copy is a transpose beyond the cache, within
// one dtype.
bool try_large_transpose(const CopyProblem& problem, Context& context);

TW_TARGET_END
