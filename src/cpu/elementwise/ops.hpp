#pragma once

#include "cpu/tile/transfer.hpp"
#include "tilewright/expression.hpp"

TW_TARGET_BEGIN

// Applies an op to dense strips, in whole vectors: `bytes` is rounded up. `out` may be an argument.
// Only float32 results are streamed.
using StripOp = void (*)(const std::byte* const* arguments, std::byte* out, int64_t bytes,
                         Stores stores);

// For operands of a compute type.
StripOp strip_op(Op op, DType type);

TW_TARGET_END
