// Matrix products in float32, float16 and bfloat16. All tensors of a call have one dtype. Sums are
// kept in float32 and rounded once.
#pragma once

#include <optional>

#include "tilewright/context.hpp"
#include "tilewright/tensor.hpp"

namespace tilewright {

/// The shape of a·b.
Dims matmul_shape(const TensorView& a, const TensorView& b);

/// out = a·b for a [..., m, k] and b [..., k, n]. Batch dimensions broadcast. A vector counts as
/// one row of a or one column of b, and that axis is left out of the result.
void matmul(const TensorView& a, const TensorView& b, const TensorView& out,
            Context& context = default_context());

/// The shape of x·weightᵀ.
Dims linear_shape(const TensorView& x, const TensorView& weight);

/// out = x·weightᵀ + bias for x [..., k] and weight [n, k] or [k]. The bias broadcasts to out.
void linear(const TensorView& x, const TensorView& weight, const std::optional<TensorView>& bias,
            const TensorView& out, Context& context = default_context());

}  // namespace tilewright
