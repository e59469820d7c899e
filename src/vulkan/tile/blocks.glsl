// Converts a run of up to 32 values between any float or quantised dtypes.

struct Run {
  Address data;
  int64_t stride;  // Between values; a block ignores it.
  int dtype;
};

void quantize(Run from, Run to) {
  // NaN counts as the largest, and the first of equal magnitudes gives the sign.
  uint extreme = floatBitsToUint(load_float(from.data, from.stride, 0, from.dtype));
  for (int i = 1; i < 32; ++i) {
    uint bits = floatBitsToUint(load_float(from.data, from.stride, i, from.dtype));
    if ((bits & 0x7fffffffu) > (extreme & 0x7fffffffu)) extreme = bits;
  }
  bool is_q8 = to.dtype == Q8_0;
  float scale = quotient(uintBitsToFloat(is_q8 ? extreme & 0x7fffffffu : extreme ^ 0x80000000u), is_q8 ? 127.0 : 8.0);
  float inverse = quotient(1.0, scale);
  store_float(to.data, F16, scale);
  for (int i = 0; i < 32; ++i) {
    precise float ratio = load_float(from.data, from.stride, i, from.dtype) * inverse;
    if (!is_finite(scale) || !is_finite(inverse)) ratio = 0.0;
    if (is_q8) {
      // Halves round away from zero.
      precise float fraction = ratio - trunc(ratio);
      Byte(to.data + 2 + i).value = uint8_t(int(ratio) + int(fraction * 2.0));
    } else {
      precise float shifted = ratio + 8.5;
      Byte pair = Byte(to.data + 2 + i % 16);
      int code = min(int(shifted), 15);
      pair.value = uint8_t(i < 16 ? code : int(pair.value) | code << 4);
    }
  }
}

// `count` is 32 if either run is a block.
void convert_run(Run from, Run to, int count) {
  if (to.dtype < Q8_0) {
    for (int i = 0; i < count; ++i) {
      store_float(to.data + i * to.stride, to.dtype, load_float(from.data, from.stride, i, from.dtype));
    }
  } else if (from.dtype == to.dtype) {
    for (int i = 0; i < (to.dtype == Q8_0 ? 34 : 18); i += 2) move_item(from.data + i, to.data + i, 2);
  } else {
    quantize(from, to);
  }
}
