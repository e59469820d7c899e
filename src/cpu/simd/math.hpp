// Elementary functions on float32 lanes. The polynomials are minimax fits.
#pragma once

#include "cpu/simd/simd.hpp"

TW_TARGET_BEGIN

inline constexpr float kLog2E = 1.44269504F;

// Horner's rule, the highest power first.
template <class... Coefficients>
TW_INLINE F32 polynomial(F32 x, float leading, Coefficients... rest) {
  F32 sum = splat(leading);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

// e^x for x ≤ 0, as softmax needs it: exactly 1 at 0, and 0 rather than a subnormal, which is slow
// to multiply on many CPUs. The absolute error is under 2e-7.
TW_INLINE F32 exp_nonpositive(F32 x) {
  const F32 exponent = x * kLog2E;
  const F32 whole = round(exponent);
  const F32 fraction = polynomial(exponent - whole, 0.00132647273F, 0.00967151299F, 0.0555073358F,
                                  0.240222424F, 0.693147004F, 1.0F);
  return exponent < -126.0F ? F32{} : scale_by_power_of_two(fraction, whole);
}

TW_INLINE F32 tanh(F32 x) {
  const F32 magnitude = abs(x);
  const F32 square = x * x;
  const F32 series = polynomial(square, -0.0057170447F, 0.0206505861F, -0.0537434965F, 0.133314908F,
                                -0.333332837F);
  const F32 near_zero = fma(series * square, magnitude, magnitude);
  const F32 decay = exp_nonpositive(magnitude * -2.0F);
  return copy_sign(magnitude < 0.625F ? near_zero : 1.0F - (decay + decay) / (1.0F + decay), x);
}

TW_TARGET_END
