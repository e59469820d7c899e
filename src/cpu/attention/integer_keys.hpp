// Q·K on the int8 unit, for few queries and quantised keys. The keys' codes are used as they are.
#pragma once

#include "cpu/tile/strips.hpp"
#include "ops/attention/problem.hpp"

TW_TARGET_BEGIN

bool has_integer_keys(const AttentionProblem& problem);

// Rounds a query to 15 bits, in place, as the function below takes it.
void round_query(float* query, int64_t d);

// As dot_strip, for dense rows of Q8_0 or Q4_0.
void dot_strip_as_integers(DType dtype, const StripWork& work, FloatRows q, float scale,
                           FloatRows scores);

TW_TARGET_END
