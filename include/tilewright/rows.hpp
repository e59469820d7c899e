// Kernels that work row by row, in float32, float16 and bfloat16. `out` has x's dtype and shape,
// and may be x. The other tensors may have any floating-point dtype. All arithmetic is in float32,
// and the result is rounded once. A row's result depends on neither the layout nor the other rows.
#pragma once

#include <optional>

#include "tilewright/context.hpp"
#include "tilewright/tensor.hpp"

namespace tilewright {

/// out = x / √(mean(x²) + eps) · weight, over the last axis of x [..., n]. The weight is [n].
void rms_norm(const TensorView& x, const std::optional<TensorView>& weight, double eps,
              const TensorView& out, Context& context = default_context());

/// out = (x − mean(x)) / √(variance(x) + eps) · weight + bias, likewise.
void layer_norm(const TensorView& x, const std::optional<TensorView>& weight,
                const std::optional<TensorView>& bias, double eps, const TensorView& out,
                Context& context = default_context());

/// out = eˣ / Σ eˣ along `dim`. A row with NaN, infinity or nothing but minus infinity gives NaN.
void softmax(const TensorView& x, std::int64_t dim, const TensorView& out,
             Context& context = default_context());

/// The logarithm of softmax.
void log_softmax(const TensorView& x, std::int64_t dim, const TensorView& out,
                 Context& context = default_context());

/// Rotary position embedding. cos and sin broadcast to [..., pairs] for x [..., n]. Pair i is the
/// values i and i + pairs of a row, or 2i and 2i + 1 if `interleaved`. It turns from (a, b) into
/// (a·cos − b·sin, b·cos + a·sin). The values from 2·pairs on pass through.
void rope(const TensorView& x, const TensorView& cos, const TensorView& sin, bool interleaved,
          const TensorView& out, Context& context = default_context());

}  // namespace tilewright
