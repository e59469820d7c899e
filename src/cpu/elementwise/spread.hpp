#pragma once

#include "cpu/simd/store_two.hpp"

TW_TARGET_BEGIN

// The elements that fill one vector in memory, as float32 in whichever order is quickest.
template <class T>
struct Spread {
  static constexpr int kParts = 4 / sizeof(T);
  static constexpr int64_t kElements = kVectorBytes / sizeof(T);
  F32 parts[kParts];

  TW_INLINE static Spread read(const T* run) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const U32 pairs = load_bits<U32>(run);
      return {bit_cast<F32>(pairs << 16), bit_cast<F32>(pairs & 0xffff0000U)};
    } else if constexpr (kParts == 2) {
      return {load(run), load(run + kLanes)};
    } else {
      return {load(run)};
    }
  }

  // Reads `count` elements and not a byte more. The others are zero.
  TW_INLINE static Spread read_first(const T* run, int64_t count) {
    T padded[kElements];
    store_bits(padded, load_first_bytes<U32>(run, count * int64_t{sizeof(T)}));
    return read(padded);
  }

  TW_INLINE U32 bits() const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      // A NaN that comes of bfloat16 operands has no low bits.
      const U32 even = bit_cast<U32>(parts[0]);
      const U32 odd = bit_cast<U32>(parts[1]);
      return round_to_bfloat16(bit_cast<Halves>(even >> 16 | (odd & 0xffff0000U)),
                               bit_cast<Halves>((even & 0xffffU) | odd << 16));
    } else if constexpr (kParts == 2) {
      return encode_two<T>(parts[0], parts[1]);
    } else {
      return bit_cast<U32>(parts[0]);
    }
  }
};

TW_TARGET_END
