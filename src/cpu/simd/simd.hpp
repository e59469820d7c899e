// The SIMD layer: the current target's primitives, and the loads and stores built on them.
// Only *.simd.cpp files may include it. The build compiles those once for each target.
#pragma once

#include "core/element.hpp"
#include TW_TARGET_HEADER

TW_TARGET_BEGIN

// How lanes of type T look in memory, and how they become float32 and back.
template <class T>
struct Stored;

template <>
struct Stored<float> {
  using Bits = F32;
  TW_INLINE static F32 decode(F32 bits) { return bits; }
  TW_INLINE static F32 encode(F32 value) { return value; }
};

template <>
struct Stored<Float16> {
  using Bits = U16;
  TW_INLINE static F32 decode(U16 bits) { return from_float16(bits); }
  TW_INLINE static U16 encode(F32 value) { return to_float16(value); }
};

template <>
struct Stored<BFloat16> {
  using Bits = U16;
  TW_INLINE static F32 decode(U16 bits) { return bit_cast<F32>(zero_extend(bits) << 16); }
  TW_INLINE static U16 encode(F32 value) {
    const U32 raw = bit_cast<U32>(value);
    const U32 rounded = raw + 0x7fffU + ((raw >> 16) & 1U);
    return narrow((value == value ? rounded : raw | 0x400000U) >> 16);
  }
};

// False is zero and true is not.
template <>
struct Stored<Bool> {
  using Bits = U8;
  TW_INLINE static F32 decode(U8 bits) { return convert<F32>(bit_cast<I32>(zero_extend(bits))); }
};

template <class T>
TW_INLINE F32 load(const T* source) {
  return Stored<T>::decode(load_bits<typename Stored<T>::Bits>(source));
}

// Reads `count` elements, at most kLanes, and not a byte more. The other lanes are zero.
template <class T>
TW_INLINE F32 load_first(const T* source, int64_t count) {
  using Bits = typename Stored<T>::Bits;
  return Stored<T>::decode(load_first_bytes<Bits>(source, count * int64_t{sizeof(T)}));
}

template <class T>
TW_INLINE void store(T* destination, F32 value) {
  store_bits(destination, Stored<T>::encode(value));
}

template <class T>
TW_INLINE void store_first(T* destination, F32 value, int64_t count) {
  store_first_bytes(destination, Stored<T>::encode(value), count * int64_t{sizeof(T)});
}

// Keeps the compiler from regrouping stores. Streamed parts of a cache line, for one, are merged
// only if they arrive together.
TW_INLINE void keep_order() { asm volatile(""); }

// Hides how a pointer was formed. GCC would otherwise form it again for every load, or keep what
// was loaded through it.
template <class T>
TW_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Bypasses the cache, for an address that is a multiple of 16: all that NumPy promises.
template <class V>
TW_INLINE void stream_bits(void* destination, V value) {
  if constexpr (sizeof(V) < 16) {
    store_bits(destination, value);
  } else if constexpr (sizeof(V) == 16) {
    stream_16(destination, bit_cast<Bytes16>(value));
  } else {
    if constexpr (sizeof(V) == kVectorBytes) {
      if (reinterpret_cast<std::uintptr_t>(destination) % kVectorBytes == 0) {
        return store_streaming(destination, bit_cast<U32>(value));
      }
    }
    Bytes16 parts[sizeof(V) / 16];
    store_bits(parts, value);
    TW_UNROLL
    for (std::size_t i = 0; i < sizeof(V) / 16; ++i) {
      stream_16(static_cast<std::byte*>(destination) + 16 * i, parts[i]);
      keep_order();
    }
  }
}

// An address to prefetch, which need not be valid.
TW_INLINE const std::byte* displaced(const void* address, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<const std::byte*>(reinterpret_cast<std::uintptr_t>(address) + bytes);
}

// Into the L2 cache, which can track more misses than L1.
TW_INLINE void prefetch(const void* address, int64_t bytes_ahead = 0) {
  __builtin_prefetch(displaced(address, bytes_ahead), 0, 2);
}

TW_INLINE void prefetch_bytes(const void* address, int64_t bytes_ahead, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) prefetch(address, bytes_ahead + at);
}

// 0, 1, 2, ...
TW_INLINE F32 lane_numbers() {
  F32 numbers{};
  TW_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = static_cast<float>(lane);
  return numbers;
}

TW_TARGET_END
