// Stores two vectors of results at once, which takes a third less work for bfloat16.
#pragma once

#include "cpu/simd/shuffle.hpp"

TW_TARGET_BEGIN

struct OddLanes {
  static constexpr int source(int lane, int /*lanes*/) { return 2 * lane + 1; }
};

// Leaves the nearest bfloat16 in the high half of each lane, unless that is NaN.
TW_INLINE I16 round_to_high_halves(F32 value) {
  const U32 raw = bit_cast<U32>(value);
  return bit_cast<I16>(raw + 0x7fffU + ((raw >> 16) & 1U));
}

template <class Bits>
TW_INLINE void put_bits(void* destination, Bits bits, bool streams) {
  streams ? stream_bits(destination, bits) : store_bits(destination, bits);
}

// With `AreNeighbours`, second = first + kLanes. Streaming needs multiples of 16 bytes.
template <bool AreNeighbours, class T>
TW_INLINE void store_two(T* first, F32 a, T* second, F32 b, bool streams) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (!any((a != a) | (b != b))) [[likely]] {
      const I16 both = shuffle<OddLanes>(round_to_high_halves(a), round_to_high_halves(b));
      if constexpr (AreNeighbours) return put_bits(first, both, streams);
      U16 halves[2];
      store_bits(halves, both);
      put_bits(first, halves[0], streams);
      return put_bits(second, halves[1], streams);
    }
  }
  put_bits(first, Stored<T>::encode(a), streams);
  put_bits(second, Stored<T>::encode(b), streams);
}

TW_TARGET_END
