// Elementary functions on float32 or float64 lanes, over their whole range. docs/elementwise.md
// lists the error bounds. The float32 polynomials are minimax fits; float64 uses Taylor series.
#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "cpu/simd/shuffle.hpp"

TW_TARGET_BEGIN

template <class V>
inline constexpr bool kIsF32 = std::is_same_v<V, F32>;

// The constants of a floating-point vector type.
template <class V>
struct Format {
  using T = LaneOf<V>;
  using Bits = std::conditional_t<kIsF32<V>, U32, Vector<std::uint64_t>>;
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr T kInfinite = std::numeric_limits<T>::infinity();
  static constexpr T kNotANumber = std::numeric_limits<T>::quiet_NaN();
  static constexpr T kWhole = kIsF32<V> ? 0x1p23 : 0x1p52;  // From here on, all values are whole.
  // ln 2, in two parts of which the first is exact when multiplied by an exponent.
  static constexpr T kLn2High = kIsF32<V> ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr T kLn2Low = kIsF32<V> ? 0x1.7f7d1cp-20 : 0x1.a39ef35793c76p-33;
};

template <class V>
TW_INLINE V constant(double value) {
  return static_cast<LaneOf<V>>(value) - V{};
}

// Horner's rule, the highest power first.
template <class V, class... Coefficients>
TW_INLINE V polynomial(V x, double leading, Coefficients... rest) {
  V sum = constant<V>(leading);
  ((sum = fma(sum, x, constant<V>(rest))), ...);
  return sum;
}

template <class V>
TW_INLINE V magnitude_of(V x) {
  using Bits = typename Format<V>::Bits;
  return bit_cast<V>(bit_cast<Bits>(x) & ~bit_cast<Bits>(-V{}));
}

template <class V>
TW_INLINE V with_sign_of(V magnitude, V sign) {
  using Bits = typename Format<V>::Bits;
  return bit_cast<V>(bit_cast<Bits>(magnitude_of(magnitude)) |
                     (bit_cast<Bits>(sign) & bit_cast<Bits>(-V{})));
}

// For the biased exponent of a normal number, in the low bits.
template <class V>
TW_INLINE V power_of_two(typename Format<V>::Bits biased) {
  return bit_cast<V>(biased << Format<V>::kMantissa);
}

// e^x = 2^whole · e^rest.
template <class V>
struct SplitExp {
  V whole;
  typename Format<V>::Bits biased;  // Its low bits hold whole + bias.
  V rest;

  // e^rest − 1.
  TW_INLINE V excess() const { return fma(series(), rest * rest, rest); }
  TW_INLINE V fraction() const {
    return fma(fma(series(), rest, constant<V>(1)), rest, constant<V>(1));
  }

  // (e^rest − 1 − rest) / rest².
  TW_INLINE V series() const {
    if constexpr (kIsF32<V>) {
      return polynomial(rest, 0.00138146023, 0.00836871564, 0.041668389, 0.166665211, 0.49999994);
    } else {
      return polynomial(rest, 1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800,
                        1.0 / 362880, 1.0 / 40320, 1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24,
                        1.0 / 6, 0.5);
    }
  }
};

// Without `IsExactFarOut`, the relative error of e^x grows with |x|.
template <bool IsExactFarOut = true, class V>
TW_INLINE SplitExp<V> split_exp(V x, double bias) {
  using F = Format<V>;
  const V shift = constant<V>(1.5 * F::kWhole + bias);  // Adding it rounds to a whole number.
  const V shifted = fma(x, constant<V>(1.4426950408889634), shift);
  const V whole = shifted - shift;
  const V rest =
      IsExactFarOut ? fma(whole, constant<V>(-F::kLn2Low), fma(whole, constant<V>(-F::kLn2High), x))
                    : fma(whole, constant<V>(-F::kLn2High - F::kLn2Low), x);
  return {whole, bit_cast<typename F::Bits>(shifted), rest};
}

template <class V>
TW_INLINE V exp(V x) {
  const V limit = constant<V>(kIsF32<V> ? 110 : 750);
  const SplitExp<V> split = split_exp(min(limit, max(-limit, x)), 2 * Format<V>::kBias);
  if constexpr (kIsF32<V> && kScalesByAnyPower) {
    return scale_by_power_of_two(split.fraction(), split.whole);
  } else {
    // Two factors reach the subnormals and infinity.
    const V first = power_of_two<V>(split.biased >> 1);
    return fma(split.excess(), first, first) * power_of_two<V>(split.biased - (split.biased >> 1));
  }
}

// 2^x for x from -½ to ½.
TW_INLINE F32 exp2_of_fraction(F32 x) {
  return polynomial(x, 0.00132647273F, 0.00967151299F, 0.0555073358F, 0.240222424F, 0.693147004F,
                    1.0F);
}

// e^x for x ≤ 0, as softmax needs it: exactly 1 at 0, and 0 rather than a subnormal, which is slow
// to multiply on many CPUs. The absolute error is under 2e-7.
TW_INLINE F32 exp_nonpositive(F32 x) {
  const F32 exponent = x * 1.44269504F;
  const F32 whole = round(exponent);
  const F32 fraction = exp2_of_fraction(exponent - whole);
  return exponent < -126.0F ? F32{} : scale_by_power_of_two(fraction, whole);
}

template <class V>
TW_INLINE V log(V x) {
  using F = Format<V>;
  using Bits = typename F::Bits;
  const auto is_subnormal = x < std::numeric_limits<typename F::T>::min();
  const Bits bits = bit_cast<Bits>(is_subnormal ? x * F::kWhole : x);
  // x = 2^exponent · (1 + f), with 1 + f between √½ and √2.
  const Bits one = bit_cast<Bits>(constant<V>(1));
  const Bits biased =
      (bits + one - bit_cast<Bits>(constant<V>(0.7071067811865476))) >> F::kMantissa;
  const V f = bit_cast<V>(bits + one - (biased << F::kMantissa)) - 1;
  V exponent =
      bit_cast<V>(biased | bit_cast<Bits>(constant<V>(F::kWhole))) - (F::kWhole + F::kBias);
  exponent = is_subnormal ? exponent - F::kMantissa : exponent;

  const V half_square = f * f * constant<V>(0.5);
  V cubic;  // log(1 + f) - f + f²/2
  if constexpr (kIsF32<V>) {
    cubic = f * f * f *
            polynomial(f, -0.0763449296, 0.12761575, -0.131601825, 0.142017588, -0.166233569,
                       0.200012267, -0.250008196, 0.333333313);
  } else {
    const V s = f / (f + 2);  // log(1 + f) = 2·atanh(s)
    const V series = polynomial(s * s, 2.0 / 21, 2.0 / 19, 2.0 / 17, 2.0 / 15, 2.0 / 13, 2.0 / 11,
                                2.0 / 9, 2.0 / 7, 2.0 / 5, 2.0 / 3);
    cubic = s * fma(series, s * s, half_square);
  }
  const V small = fma(exponent, constant<V>(F::kLn2Low), cubic) - half_square;
  V result = fma(exponent, constant<V>(F::kLn2High), f + small);
  result = x == F::kInfinite ? x : result;
  result = x == 0 ? constant<V>(-F::kInfinite) : result;
  return x >= 0 ? result : constant<V>(F::kNotANumber);
}

template <class V>
TW_INLINE V tanh(V x) {
  const SplitExp<V> split =
      split_exp<false>(max(constant<V>(-40), -magnitude_of(x + x)), Format<V>::kBias);
  const V scale = power_of_two<V>(split.biased);
  const V decay_less_one = fma(split.excess(), scale, scale - 1);
  return with_sign_of(decay_less_one / (decay_less_one + 2), x);
}

template <class V>
TW_INLINE V sigmoid(V x) {
  // Both sides of 1 / (1 + e^-x) are taken 2^64 times too small, which reaches the subnormals.
  const V one = constant<V>(0x1p-64);
  const V power = min(constant<V>(kIsF32<V> ? 110 : 750), max(constant<V>(-40), -x));
  const SplitExp<V> split = split_exp(power, Format<V>::kBias - 64);
  return one / fma(split.fraction(), power_of_two<V>(split.biased), one);
}

template <class V>
TW_INLINE V gelu_tanh(V x) {
  constexpr double kSlope = 1.5957691216057308;  // 2·√(2/π)
  return x * sigmoid(x * polynomial(x * x, kSlope * 0.044715, kSlope));
}

TW_INLINE F32 gelu(F32 x) {
  // The normal distribution's tail beyond a is 2^(a·slope − 1). The slope is fitted for the
  // absolute error of the result. At the largest a, the power's biased exponent is 0, and so is the
  // tail.
  const F32 a = min(splat(10.385F), magnitude_of(x));
  const F32 slope = polynomial(a, -1.90278365e-06, 2.80678742e-05, -0.000131541208, -0.000271853467,
                               0.00724501256, -0.0526271947, -0.459162354, -1.15111101);
  const F32 shift = splat(0x1.8p23F + Format<F32>::kBias - 1);
  const F32 shifted = fma(a, slope, shift);
  const F32 tail =
      exp2_of_fraction(fma(a, slope, shift - shifted)) * power_of_two<F32>(bit_cast<U32>(shifted));
  return x * (x < 0 ? tail : 1 - tail);
}

TW_INLINE F64 gelu(F64 x) {
  for (int i = 0; i < kLanesOf<F64>; ++i) x[i] *= 0.5 * std::erfc(x[i] * -0.7071067811865476);
  return x;
}

TW_INLINE F64 pow(F64 x, F64 y) {
  for (int i = 0; i < kLanesOf<F64>; ++i) x[i] = std::pow(x[i], y[i]);
  return x;
}

TW_INLINE F32 pow(F32 x, F32 y) {
  // y·log(x) needs more digits than the result has, so it is formed in float64.
  using Half = Vector<float, kLanes / 2>;
  Half bases[2];
  Half exponents[2];
  store_bits(bases, magnitude_of(x));
  store_bits(exponents, y);
  TW_UNROLL
  for (int i = 0; i < 2; ++i) {
    bases[i] = convert<Half>(exp(convert<F64>(exponents[i]) * log(convert<F64>(bases[i]))));
  }
  F32 result = load_bits<F32>(bases);

  const auto is_whole = [](F32 value) TW_INLINE_LAMBDA {
    const F32 size = min(splat(0x1p23F), magnitude_of(value));
    return (size + 0x1p23F) - 0x1p23F == size;
  };
  result = ((magnitude_of(x) == 1) & (y == y)) ? splat(1) : result;
  result = (is_whole(y) & ~is_whole(y * 0.5F)) ? with_sign_of(result, x) : result;
  result = ((x < 0) & (x != -kInfinity) & ~is_whole(y)) ? splat(NAN) : result;
  return ((y == 0) | (x == 1)) ? splat(1) : result;
}

TW_TARGET_END
