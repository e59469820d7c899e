// Narrows two vectors of results at once. For bfloat16 that takes a third of the work, which is
// about what AVX-512's own instruction takes, and keeps the subnormals that it would flush.
#pragma once

#include "cpu/simd/shuffle.hpp"

TW_TARGET_BEGIN

// Twice as many lanes as F32 has.
using Halves = Vector<std::uint16_t>;

template <int First>
struct EveryOther {
  static constexpr int source(int lane, int /*lanes*/) { return 2 * lane + First; }
};

// The nearest bfloat16 of each float32, given as its two halves. A NaN's low half must be zero.
TW_INLINE U32 round_to_bfloat16(Halves high, Halves low) {
  return bit_cast<U32>((low | (high & 1)) > 0x8000 ? high + 1 : high);
}

// a and then b, in a 16-bit format.
template <class T>
TW_INLINE U32 encode_two(F32 a, F32 b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (!any_nan(a, b)) [[likely]] {
      const auto first = bit_cast<Halves>(a);
      const auto second = bit_cast<Halves>(b);
      return round_to_bfloat16(shuffle<EveryOther<1>>(first, second),
                               shuffle<EveryOther<0>>(first, second));
    }
  }
  return concatenate(Stored<T>::encode(a), Stored<T>::encode(b));
}

template <class Bits>
TW_INLINE void put_bits(void* destination, Bits bits, bool streams) {
  streams ? stream_bits(destination, bits) : store_bits(destination, bits);
}

// With `AreNeighbours`, second = first + kLanes. Streaming needs multiples of 16 bytes.
template <bool AreNeighbours, class T>
TW_INLINE void store_two(T* first, F32 a, T* second, F32 b, bool streams) {
  if constexpr (kIsHalf<T> && AreNeighbours) {
    put_bits(first, encode_two<T>(a, b), streams);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    U16 halves[2];
    store_bits(halves, encode_two<T>(a, b));
    put_bits(first, halves[0], streams);
    put_bits(second, halves[1], streams);
  } else {
    put_bits(first, Stored<T>::encode(a), streams);
    put_bits(second, Stored<T>::encode(b), streams);
  }
}

TW_TARGET_END
