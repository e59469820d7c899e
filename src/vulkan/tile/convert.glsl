// Conversions and division, in integer arithmetic: Vulkan leaves rounding and subnormals to the device.

#define INFINITY uintBitsToFloat(0x7f800000u)
const float LOWEST = -3.402823466e38;

bool is_nan(float x) { return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u; }
bool is_finite(float x) { return (floatBitsToUint(x) & 0x7fffffffu) < 0x7f800000u; }

// These four go between the bits of float32 and of a 16-bit float.
uint from_float16(uint bits) {
  uint shifted = (bits & 0x7fffu) << 13;
  uint subnormal = floatBitsToUint(float(bits & 0x3ffu) * 5.9604644775390625e-8);
  uint magnitude = shifted >= 0x0f800000u ? shifted | 0x7f800000u : shifted >= 0x00800000u ? shifted + 0x38000000u : subnormal;
  return magnitude | (bits & 0x8000u) << 16;
}

uint to_float16(uint bits) {
  uint magnitude = bits & 0x7fffffffu;
  uint digits = magnitude & 0x7fffffu | 0x800000u, dropped = 126 - clamp(magnitude >> 23, 101u, 112u);
  uint subnormal = (digits + (1u << dropped - 1) - 1 + (digits >> dropped & 1u)) >> dropped;
  uint normal = min((magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1u)) >> 13, 0x7c00u);
  return (magnitude > 0x7f800000u ? 0x7e00u : magnitude < 0x38800000u ? subnormal : normal) | bits >> 16 & 0x8000u;
}

uint from_half(uint bits, int dtype) { return dtype == F16 ? from_float16(bits) : bits << 16; }

uint to_half(uint bits, int dtype) {
  if (dtype == F16) return to_float16(bits);
  return (is_nan(uintBitsToFloat(bits)) ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

// From an element's bits to those of its compute type.
uint64_t widen(uint64_t bits, int dtype) {
  uint low = uint(bits);
  if (dtype == F16 || dtype == BF16) return uint64_t(from_half(low, dtype));
  if (dtype == I16 || dtype == I8) return uint64_t(uint(bitfieldExtract(int(low), 0, 8 * size_of(dtype))));
  return dtype == BOOL ? uint64_t(low != 0) : bits;
}

// The mask is hidden from the compiler, and fields are joined with + rather than |. Mesa would split
// such an op on a constant into 32-bit halves, and lavapipe crashes on joining them in 16 lanes.
uint64_t low_bits(uint64_t value, int count) { return value & (1ul - uint64_t(two)) >> (64 - count); }
bool is_odd(uint64_t value) { return (uint(value) & 1) != 0; }

// ±digits · 2^exponent.
struct Number {
  bool is_negative, is_infinite, is_nan;
  uint64_t digits;
  int exponent;
};

int mantissa_bits(int dtype) { return dtype == F64 ? 52 : dtype == F32 ? 23 : dtype == F16 ? 10 : 7; }
int exponent_bits(int dtype) { return dtype == F64 ? 11 : dtype == F16 ? 5 : 8; }

int highest_bit(uint64_t value) {
  return value >> 32 != 0 ? 32 + findMSB(uint(value >> 32)) : findMSB(uint(value));
}

Number decode(uint64_t bits, int type) {
  if (type == I32 || type == I64) {
    int64_t whole = type == I32 ? int64_t(int(bits)) : int64_t(bits);
    return Number(whole < 0, false, false, whole < 0 ? 0ul - uint64_t(whole) : uint64_t(whole), 0);
  }
  int width = mantissa_bits(type), top = (1 << exponent_bits(type)) - 1;
  uint64_t fraction = low_bits(bits, width);
  int biased = int(bits >> width) & top;
  return Number(is_odd(bits >> (8 * size_of(type) - 1)), biased == top && fraction == 0, biased == top && fraction != 0,
                biased == 0 ? fraction : fraction + (1ul << width), max(biased, 1) - top / 2 - width);
}

// Rounds to nearest even.
uint64_t encode_float(Number number, int dtype) {
  int width = mantissa_bits(dtype), top = (1 << exponent_bits(dtype)) - 1;
  uint64_t infinity = uint64_t(top) << width;
  int biased = max(highest_bit(number.digits) + number.exponent + top / 2, 1);
  int dropped = biased - top / 2 - width - number.exponent;
  uint64_t kept = 0;
  if (dropped <= 0) {
    kept = number.digits << min(-dropped, 63);
  } else if (dropped < 64) {
    uint64_t rest = low_bits(number.digits, dropped), tie = 1ul << (dropped - 1);
    kept = number.digits >> dropped;
    if (rest > tie || (rest == tie && is_odd(kept))) ++kept;
  }
  // The leading digit, and any carry, add to the exponent.
  uint64_t magnitude = number.digits == 0 ? 0ul : min((uint64_t(min(biased, top) - 1) << width) + kept, infinity);
  if (number.is_infinite || number.is_nan) magnitude = infinity + (uint64_t(number.is_nan) << (width - 1));
  return magnitude + (uint64_t(number.is_negative) << (8 * size_of(dtype) - 1));
}

// With its leading digit where a normal float has it.
Number decode_normalized(uint64_t bits, int type) {
  Number number = decode(bits, type);
  int shift = mantissa_bits(type) - highest_bit(number.digits);
  number.digits <<= shift;
  number.exponent -= shift;
  return number;
}

// a / b on the bits of float32 or float64, correctly rounded. A device's own division may be 2.5
// units in float32's last place out, and anything at all for a divisor beyond 2^126.
uint64_t quotient(uint64_t a_bits, uint64_t b_bits, int type) {
  Number a = decode_normalized(a_bits, type), b = decode_normalized(b_bits, type);
  int width = mantissa_bits(type), step = 62 - width, found = 0;
  uint64_t divisor = max(b.digits, 1ul), rest = b.is_infinite ? 0ul : a.digits, digits = 0;
  [[dont_unroll]] for (; found < width + 3; found += step) {
    uint64_t part = (rest << step) / divisor;
    rest = (rest << step) - part * divisor;
    digits = (digits << step) + part;
  }
  bool is_undefined = a.is_nan || b.is_nan || (a.is_infinite && b.is_infinite) || (a.digits == 0 && b.digits == 0);
  // One more digit says whether anything was left.
  return encode_float(Number(a.is_negative != b.is_negative, a.is_infinite || b.digits == 0, is_undefined,
                             digits + digits + uint64_t(rest != 0), a.exponent - b.exponent - found - 1), type);
}

float quotient(float a, float b) {
  return uintBitsToFloat(uint(quotient(uint64_t(floatBitsToUint(a)), uint64_t(floatBitsToUint(b)), F32)));
}

// What does not fit in `bits` bits gives their lowest value.
uint64_t truncate_float(Number number, int bits) {
  if (number.digits == 0 || number.exponent <= -64) return 0ul;
  if (highest_bit(number.digits) + number.exponent >= bits - 1) return 1ul << (bits - 1);
  uint64_t whole = number.exponent < 0 ? number.digits >> -number.exponent : number.digits << number.exponent;
  return number.is_negative ? 0ul - whole : whole;
}

// From the bits of a compute type to those of any element, by the rules of copy.
uint64_t narrow(uint64_t bits, int from, int to) {
  if (from == to) return bits;
  if (from == F32 && (to == F16 || to == BF16)) return uint64_t(to_half(uint(bits), to));
  Number number = decode(bits, from);
  if (to <= BF16) return encode_float(number, to);
  if (to == BOOL) return uint64_t(number.digits != 0);
  if (from == F32 || from == F64) {
    bits = truncate_float(number, to == I64 ? 64 : 32);
  } else if (from == I32) {
    bits = uint64_t(int64_t(int(bits)));
  }
  return low_bits(bits, 8 * size_of(to));
}

// Value number `column` of a row of float32, a 16-bit float or quantised blocks.
float load_float(Address row, int64_t stride, int column, int dtype) {
  if (dtype >= Q8_0) {
    Address block = row + column / 32 * stride;
    int place = column % 32;
    int code = dtype == Q8_0 ? int(int8_t(Byte(block + 2 + place).value))
                             : (int(Byte(block + 2 + place % 16).value) >> (place / 16 * 4) & 15) - 8;
    return float(code) * uintBitsToFloat(from_float16(uint(Short(block).value)));
  }
  Address at = row + column * stride;
  return dtype == F32 ? Float(at).value : uintBitsToFloat(from_half(uint(Short(at).value), dtype));
}

// For float32 and the 16-bit floats.
void store_float(Address at, int dtype, float value) {
  if (dtype == F32) {
    Float(at).value = value;
  } else {
    Short(at).value = uint16_t(to_half(floatBitsToUint(value), dtype));
  }
}
