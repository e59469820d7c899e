#pragma once

#include "cpu/simd/simd.hpp"
#include "ops/rows/problem.hpp"
#include "tilewright/context.hpp"

TW_TARGET_BEGIN

// With vectors along each row, or across neighbouring rows.
void normalize_rows(const NormalizeProblem& problem, bool is_across, Context& context);

void turn_rows(const RopeProblem& problem, Context& context);

TW_TARGET_END
