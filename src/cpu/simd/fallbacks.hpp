// Primitives built from others, for targets that have no instruction for them. A target's header
// takes the ones that it wants with a using-declaration.
#pragma once

#include "cpu/simd/vector.hpp"

TW_TARGET_BEGIN
namespace fallback {

// Touches only the first `bytes` bytes; the other lanes are zero.
template <class V>
TW_INLINE V load_first_bytes(const void* source, int64_t bytes) {
  V value{};
  std::memcpy(&value, source, bytes);
  return value;
}

template <class V>
TW_INLINE void store_first_bytes(void* destination, V value, int64_t bytes) {
  std::memcpy(destination, &value, bytes);
}

// value·2^exponent, for a whole exponent from -126 to 127.
TW_INLINE F32 scale_by_power_of_two(F32 value, F32 exponent) {
  // The sum leaves the biased exponent in the low bits of the mantissa.
  return value * bit_cast<F32>(bit_cast<U32>(exponent + (0x1.8p23F + 127)) << 23);
}

inline bool has_bf16_products() { return false; }

// sum + a·b, where each lane of a and b holds two bfloat16 values.
TW_INLINE F32 multiply_add_bf16(F32 a, F32 b, F32 sum) {
  const U32 x = bit_cast<U32>(a);
  const U32 y = bit_cast<U32>(b);
  return sum + bit_cast<F32>(x & 0xffff0000U) * bit_cast<F32>(y & 0xffff0000U) +
         bit_cast<F32>(x << 16) * bit_cast<F32>(y << 16);
}

// Stores to aligned addresses that bypass the cache, and the fence that ends a run of them.
TW_INLINE void store_streaming(void* destination, U32 value) { store_bits(destination, value); }
TW_INLINE void stream_16(void* destination, Bytes16 value) { store_bits(destination, value); }
TW_INLINE void finish_streaming() {}

}  // namespace fallback
TW_TARGET_END
