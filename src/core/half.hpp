// The two 16-bit float formats, and scalar conversions that round to nearest even.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

// Marks what CUDA kernels may call too.
#ifdef __CUDACC__
#define TW_PORTABLE __host__ __device__
#else
#define TW_PORTABLE
#endif

namespace tilewright {

struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  TW_PORTABLE explicit Float16(float value) {
    const auto raw = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = raw & 0x7fffffffU;
    std::uint32_t result = 0x7c00;
    if (magnitude > 0x7f800000U) {
      result = 0x7e00;
    } else if (magnitude < 0x38800000U) {
      // Adding 0.5 leaves the subnormal's bits, rounded, at the bottom of the mantissa.
      result = std::bit_cast<std::uint32_t>(std::fabs(value) + 0.5F) - 0x3f000000U;
    } else if (magnitude < 0x47800000U) {
      result = (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    }
    bits = static_cast<std::uint16_t>(result | ((raw >> 16) & 0x8000U));
  }

  TW_PORTABLE explicit operator float() const {
    const std::uint32_t shifted = (bits & 0x7fffU) << 13;
    float magnitude = static_cast<float>(bits & 0x3ffU) * 0x1p-24F;
    if (shifted >= 0x0f800000U) {
      magnitude = std::bit_cast<float>(shifted | 0x7f800000U);
    } else if (shifted >= 0x00800000U) {
      magnitude = std::bit_cast<float>(shifted + 0x38000000U);
    }
    return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
  }
};

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  TW_PORTABLE explicit BFloat16(float value) {
    const auto raw = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = raw + 0x7fffU + ((raw >> 16) & 1U);
    bits = static_cast<std::uint16_t>((std::isnan(value) ? raw | 0x400000U : rounded) >> 16);
  }

  TW_PORTABLE explicit operator float() const {
    return std::bit_cast<float>(std::uint32_t{bits} << 16);
  }
};

}  // namespace tilewright
