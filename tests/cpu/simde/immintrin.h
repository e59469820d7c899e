// Stands in for the compiler's header, so that the AVX-512 target runs on any x86-64 CPU.
#pragma once

#include <emmintrin.h>

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-signed-char-misuse)
#define __m128bh simde_alias_m128bh  // A recent Clang has its own.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cmath>
#include <cstdint>
#include <cstring>

// The rest are the intrinsics that SIMDe 0.7 lacks, and the masked accesses, which must not touch
// the bytes that are masked off.
namespace emulated {

template <class V>
V masked_load(std::uint64_t mask, const void* source) {
  V value{};
  for (std::size_t i = 0; i < sizeof(V); ++i) {
    if ((mask >> i & 1) != 0)
      reinterpret_cast<char*>(&value)[i] = static_cast<const char*>(source)[i];
  }
  return value;
}

template <class V>
void masked_store(void* destination, std::uint64_t mask, V value) {
  for (std::size_t i = 0; i < sizeof(V); ++i) {
    if ((mask >> i & 1) != 0)
      static_cast<char*>(destination)[i] = reinterpret_cast<char*>(&value)[i];
  }
}

template <class Result, class To, class From, class V>
Result convert_lanes(V value) {
  From from[16];
  To to[16];
  std::memcpy(from, &value, sizeof(from));
  for (int i = 0; i < 16; ++i) to[i] = static_cast<To>(from[i]);
  return __builtin_bit_cast(Result, to);
}

inline __m512 from_half(__m256i bits) {
  const __m256 halves[] = {_mm256_cvtph_ps(_mm256_extracti128_si256(bits, 0)),
                           _mm256_cvtph_ps(_mm256_extracti128_si256(bits, 1))};
  return __builtin_bit_cast(__m512, halves);
}

inline __m256i to_half(__m512 value) {
  __m256 halves[2];
  std::memcpy(halves, &value, sizeof(value));
  return _mm256_set_m128i(_mm256_cvtps_ph(halves[1], 0), _mm256_cvtps_ph(halves[0], 0));
}

// SIMDe forms the power in float32, where it may overflow.
inline __m512 scale(__m512 value, __m512 exponent) {
  for (int i = 0; i < 16; ++i)
    value[i] = static_cast<float>(value[i] * std::exp2(double{exponent[i]}));
  return value;
}

}  // namespace emulated

#define _MM_FROUND_NO_EXC SIMDE_MM_FROUND_NO_EXC
#define _bzhi_u64(bits, count) ((count) >= 64 ? (bits) : (bits) & ~(~0ULL << (count)))
#define _mm512_maskz_loadu_epi8 emulated::masked_load<__m512i>
#define _mm256_maskz_loadu_epi8 emulated::masked_load<__m256i>
#define _mm_maskz_loadu_epi8 emulated::masked_load<__m128i>
#define _mm512_mask_storeu_epi8 emulated::masked_store
#define _mm256_mask_storeu_epi8 emulated::masked_store
#define _mm_mask_storeu_epi8 emulated::masked_store
#define _mm512_cvtepu16_epi32 emulated::convert_lanes<__m512i, std::int32_t, std::uint16_t>
#define _mm512_cvtepu8_epi32 emulated::convert_lanes<__m512i, std::int32_t, std::uint8_t>
#define _mm512_cvtepi8_epi32 emulated::convert_lanes<__m512i, std::int32_t, std::int8_t>
#define _mm512_cvtepi32_epi16 emulated::convert_lanes<__m256i, std::int16_t, std::int32_t>
#define _mm512_cvtph_ps emulated::from_half
#define _mm512_maskz_cvtps_ph(all_lanes, value, to_nearest) emulated::to_half(value)
#define _mm512_stream_si512 _mm512_store_si512
#undef _mm512_scalef_ps
#define _mm512_scalef_ps emulated::scale
#undef _mm512_madd_epi16  // SIMDe 0.7 gives its alias four arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
// NOLINTEND(bugprone-reserved-identifier,bugprone-signed-char-misuse)
