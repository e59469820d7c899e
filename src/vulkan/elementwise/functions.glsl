// Elementary functions of `real`, which is float or double. GLSL's own are too loose, or missing.
// The method and the coefficients are those of cpu/simd/math.hpp.

// e^x = 2^exponent · (1 + excess).
real split_exp(real x, out int exponent) {
  real whole = roundEven(x * real(1.4426950408889634lf));
  exponent = int(whole);
  precise real rest = x - whole * LN2_HIGH - whole * LN2_LOW;
  precise real excess = exp_series(rest) * (rest * rest) + rest;
  return excess;
}

real exponential(real x) {
  int exponent;
  precise real result = split_exp(clamp(x, -EXP_LIMIT, EXP_LIMIT), exponent) + 1;
  // Two factors reach the subnormals and infinity.
  result = result * power_of_two(x, exponent / 2) * power_of_two(x, exponent - exponent / 2);
  return is_nan(x) ? x : result;
}

real logarithm(real x) {
  if (x == 0) return -real(INFINITY);
  if (x == real(INFINITY) || is_nan(x)) return x;
  if (x < 0) return real(NAN);
  // x = 2^exponent · (1 + f), with 1 + f between √½ and √2.
  bool is_tiny = x < real(1e-30);
  int whole;
  precise real f = split_normal(is_tiny ? x * real(18446744073709551616.0lf) : x, whole);
  bool is_low = f < real(0.7071067811865476lf);
  f = (is_low ? f + f : f) - 1;
  real exponent = real(whole - int(is_low) - (is_tiny ? 64 : 0));
  precise real half_square = f * f * real(0.5);
  precise real result = exponent * LN2_HIGH + (f + (exponent * LN2_LOW + log_cubic(f, half_square) - half_square));
  return result;
}

real hyperbolic_tangent(real x) {
  int exponent;
  real excess = split_exp(max(abs(x) * -2, real(-40)), exponent);
  real scale = power_of_two(x, exponent);
  precise real decay_less_one = excess * scale + (scale - 1);
  precise real magnitude = abs(decay_less_one / (decay_less_one + 2));
  return is_nan(x) || x == 0 ? x : x < 0 ? -magnitude : magnitude;
}

real sigmoid(real x) {
  real decay = exponential(-abs(x));
  precise real result = (x < 0 ? decay : real(1)) / (decay + 1);
  return result;
}

real compute(int op, real a, real b) {
  const real SLOPE = real(1.5957691216057308lf);  // 2·√(2/π)
  precise real result;
  switch (op) {
    case NEG: result = -a; break;
    case ABS: result = abs(a); break;
    case EXP: result = exponential(a); break;
    case LOG: result = logarithm(a); break;
    case SQRT: result = a < 0 ? real(NAN) : sqrt(a); break;
    case RSQRT: result = a < 0 ? real(NAN) : 1 / sqrt(a); break;
    case TANH: result = hyperbolic_tangent(a); break;
    case RELU: result = a < 0 ? real(0) : a; break;
    case SIGMOID:
    case SILU:
    case GELU_TANH:
      result = sigmoid(op == GELU_TANH ? a * (a * a * (SLOPE * real(0.044715lf)) + SLOPE) : a);
      if (op != SIGMOID) result *= a;
      break;
    case ADD: result = a + b; break;
    case SUB: result = a - b; break;
    case MUL: result = a * b; break;
    case MAXIMUM: result = is_nan(a) || a > b ? a : b; break;
    default: result = is_nan(a) || a < b ? a : b; break;
  }
  return result;
}

bool compare(int op, real a, real b) {
  if (is_nan(a) || is_nan(b)) return op == NE;
  return holds(op, a < b, a == b);
}
