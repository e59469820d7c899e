#pragma once

#include "cpu/simd/simd.hpp"
#include "tilewright/expression.hpp"

TW_TARGET_BEGIN

// Applies an op to dense strips, in whole vectors: `bytes` is rounded up. `out` may be an argument.
using StripOp = void (*)(const std::byte* const* arguments, std::byte* out, int64_t bytes);

// For operands of a compute type.
StripOp strip_op(Op op, DType type);

TW_TARGET_END
