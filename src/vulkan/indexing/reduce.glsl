// What both kinds of scatter know of a reduction.

const int NONE = 0, PRODUCT = 2, MEAN = 3, LEAST = 4, GREATEST = 5;

// On the bits of the dtype's compute type. An integer's total wraps first, and the mean rounds down.
uint64_t mean_of(uint64_t total, int64_t count, int dtype) {
  int type = compute_type(dtype);
  if (type == F32 || type == F64) return quotient(total, encode_float(decode(uint64_t(count), I64), type), type);
  int64_t wrapped = type == I64 ? int64_t(total) : int64_t(int(widen(narrow(total, type, dtype), dtype)));
  int64_t truncated = wrapped / count;
  return narrow(uint64_t(truncated - int64_t(truncated * count > wrapped)), I64, type);
}
