// The elementwise ops on the bits of one value.

const int NEG = 0, ABS = 1, EXP = 2, LOG = 3, SQRT = 4, RSQRT = 5, TANH = 6, SIGMOID = 7, RELU = 8;
const int SILU = 9, GELU = 10, GELU_TANH = 11, ADD = 12, SUB = 13, MUL = 14, DIV = 15, POW = 16;
const int MAXIMUM = 17, MINIMUM = 18, EQ = 19, NE = 20, LT = 21, LE = 22, GT = 23, GE = 24, WHERE = 25;

#define NAN uintBitsToFloat(0x7fc00000u)

bool holds(int op, bool is_less, bool is_equal) {
  if (op == EQ || op == NE) return is_equal == (op == EQ);
  return op == LT ? is_less : op == GE ? !is_less : (is_less || is_equal) == (op == LE);
}

// The first argument only chooses the type.
float power_of_two(float like, int exponent) { return intBitsToFloat((exponent + 127) << 23); }

float split_normal(float x, out int exponent) { return frexp(x, exponent); }

float exp_series(float x) {
  return (((0.00138146023 * x + 0.00836871564) * x + 0.041668389) * x + 0.166665211) * x + 0.49999994;
}

// log(1 + f) - f + f²/2
float log_cubic(float f, float half_square) {
  float high = ((-0.0763449296 * f + 0.12761575) * f - 0.131601825) * f + 0.142017588;
  return f * f * f * ((((high * f - 0.166233569) * f + 0.200012267) * f - 0.250008196) * f + 0.333333313);
}

#define real float
#define LN2_HIGH 0.693145751953125
#define LN2_LOW 1.428606765330187e-6
#define EXP_LIMIT 110.0
#include "elementwise/functions.glsl"
#undef real
#undef LN2_HIGH
#undef LN2_LOW
#undef EXP_LIMIT

float gelu(float x) {
  // The normal distribution's tail beyond a is e^(-a²/2) times a smooth function of t.
  float a = min(abs(x), 15.0), t = a / (a + 4);
  float high = (((0.0125291236 * t - 0.0862613618) * t + 0.202977225) * t - 0.141400546) * t - 0.152489915;
  float low = ((((high * t + 0.0878494382) * t + 0.875209153) * t - 2.10690022) * t + 2.4042511) * t - 1.59576952;
  precise float tail = (low * t + 0.5) * exponential(a * a * -0.5);
  precise float result = x * (x < 0 ? tail : 1 - tail);
  return result;
}

#ifdef FLOAT64
bool is_nan(double x) { return low_bits(doubleBitsToUint64(x), 63) > 0x7ff0000000000000ul; }
double power_of_two(double like, int exponent) { return int64BitsToDouble(int64_t(exponent + 1023) << 52); }

// Like frexp, for a positive normal number. lavapipe crashes on its own in 16 lanes.
double split_normal(double x, out int exponent) {
  exponent = int(doubleBitsToUint64(x) >> 52) - 1022;
  return uint64BitsToDouble(low_bits(doubleBitsToUint64(x), 52) + (1022ul << 52));
}

double exp_series(double x) {
  double sum = 0, factor = 1.0lf / 6227020800.0lf;
  [[unroll]] for (int order = 13; order > 2; factor *= order--) sum = sum * x + factor;
  return sum * x + 0.5lf;
}

// log(1 + f) = 2·atanh(s)
double log_cubic(double f, double half_square) {
  double s = f / (f + 2), series = 0;
  [[unroll]] for (int order = 21; order > 1; order -= 2) series = series * (s * s) + 2.0lf / order;
  return s * (series * (s * s) + half_square);
}

#define real double
#define LN2_HIGH 0.6931471803691238lf
#define LN2_LOW 1.9082149292705877e-10lf
#define EXP_LIMIT 750.0lf
#include "elementwise/functions.glsl"
#undef real

// y·log(x) needs more digits than the result has.
float power(float x, float y) {
  if (y == 0 || x == 1 || (x == -1 && abs(y) == INFINITY)) return 1.0;
  bool is_whole = floor(y) == y, keeps_sign = is_whole && floor(y * 0.5) != y * 0.5;
  if (x < 0 && x != -INFINITY && !is_whole) return NAN;
  precise double product = double(y) * logarithm(double(abs(x)));
  uint magnitude = uint(narrow(doubleBitsToUint64(exponential(product)), F64, F32));
  return uintBitsToFloat(keeps_sign ? magnitude | floatBitsToUint(x) & 0x80000000u : magnitude);
}
#endif

int64_t compute(int op, int64_t a, int64_t b) {
  switch (op) {
    case NEG: return -a;
    case ABS: return a < 0 ? -a : a;
    case RELU: return max(a, 0l);
    case ADD: return a + b;
    case SUB: return a - b;
    case MUL: return a * b;
    case MAXIMUM: return max(a, b);
    case MINIMUM: return min(a, b);
  }
  if (b < 0 && a != 1 && a != -1) return 0l;
  int64_t result = 1;
  for (int64_t left = b < 0 ? int64_t(is_odd(b)) : b; left != 0; left >>= 1, a *= a) {
    if (is_odd(left)) result *= a;
  }
  return result;
}

// On the bits of a compute type. Comparisons give 0 or 1.
uint64_t apply(int op, int type, uint64_t a, uint64_t b) {
  if (op == DIV) return quotient(a, b, type);
  bool compares = op >= EQ;
  if (type == F32) {
    float x = uintBitsToFloat(uint(a)), y = uintBitsToFloat(uint(b));
    if (compares) return uint64_t(compare(op, x, y));
#ifdef FLOAT64
    if (op == POW) return uint64_t(floatBitsToUint(power(x, y)));
#endif
    return uint64_t(floatBitsToUint(op == GELU ? gelu(x) : compute(op, x, y)));
  }
#ifdef FLOAT64
  if (type == F64) {
    double x = uint64BitsToDouble(a), y = uint64BitsToDouble(b);
    return compares ? uint64_t(compare(op, x, y)) : doubleBitsToUint64(compute(op, x, y));
  }
#endif
  int64_t x = type == I32 ? int64_t(int(a)) : int64_t(a), y = type == I32 ? int64_t(int(b)) : int64_t(b);
  if (compares) return uint64_t(holds(op, x < y, x == y));
  return low_bits(compute(op, x, y), type == I32 ? 32 : 64);
}
