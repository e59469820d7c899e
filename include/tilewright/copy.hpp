#pragma once

#include "tilewright/context.hpp"
#include "tilewright/scalar.hpp"

namespace tilewright {

/// Copies src, broadcast to out's shape, between any two dtypes and layouts.
///
/// To a floating-point dtype a value is rounded once, to nearest even. To an integer one it is
/// truncated and wraps; NaN and floats beyond int32 (for int64: beyond int64) count as the lowest
/// value of that type.
///
/// If one side is quantised, the other is too, or is float32, float16 or bfloat16. Their rows must
/// hold the same number of values.
void copy(const TensorView& src, const TensorView& out, Context& context = default_context());

/// Another name for copy: out's dtype is the one to cast to.
inline void cast(const TensorView& x, const TensorView& out, Context& context = default_context()) {
  copy(x, out, context);
}

/// out = x·factor + bias, converted as by copy. A bias of zero is left out.
void scale(const TensorView& x, Scalar factor, Scalar bias, const TensorView& out,
           Context& context = default_context());

}  // namespace tilewright
