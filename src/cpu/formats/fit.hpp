// What the encoders share: the choice of scales, and the rounding to codes.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "cpu/formats/format.hpp"
#include "cpu/simd/math.hpp"

TW_TARGET_BEGIN

// NaN if any value is.
TW_INLINE float largest_magnitude(const float* values, int count) {
  F32 largest{};
  I32 has_nan{};
  for (int at = 0; at < count; at += kLanes) {
    const F32 value = load(values + at);
    largest = max(magnitude_of(value), largest);
    has_nan |= value != value;
  }
  return any(has_nan) ? NAN : reduce_max(largest);
}

// The first value of the largest magnitude, with its sign.
TW_INLINE float extreme_of(const float* values, int count) {
  const float largest = largest_magnitude(values, count);
  F32 first = splat(static_cast<float>(-count));
  for (int at = 0; at < count; at += kLanes) {
    const F32 place = lane_numbers() + static_cast<float>(at);
    first = magnitude_of(load(values + at)) == largest ? max(-place, first) : first;
  }
  return std::isnan(largest) ? largest : values[-static_cast<int>(reduce_max(first))];
}

// Gives each vector of (values + minimum) / scale to `code_of`, and stores the codes. A scale that
// has no finite inverse is stored as zero, infinity or NaN, so its codes don't matter: they get
// that of 0.
template <class CodeOf>
TW_INLINE void find_codes(const float* values, int count, float scale, std::int32_t* codes,
                          CodeOf code_of, float minimum = 0) {
  const float inverse = 1 / scale;
  const bool is_usable = std::isfinite(scale) && std::isfinite(inverse) && std::isfinite(minimum);
  for (int at = 0; at < count; at += kLanes) {
    store_bits(codes + at, code_of(is_usable ? (load(values + at) + minimum) * inverse : F32{}));
  }
}

// Byte j gets the low four bits of code j, and above them those of code j + count.
TW_INLINE void store_nibbles(const std::int32_t* codes, int count, std::byte* bytes) {
  for (int at = 0; at < count; ++at) {
    bytes[at] = static_cast<std::byte>((codes[at] & 15) | (codes[at + count] & 15) << 4);
  }
}

// The nearest whole number from `low` to `high`. NaN gives `low`.
TW_INLINE F32 nearest_within(F32 ratio, float low, float high) {
  return round(min(max(ratio, splat(low)), splat(high)));
}

// The place of the nearest entry in a rising table. A tie goes to the lower one.
template <std::size_t Size>
TW_INLINE I32 nearest_entry(const std::array<int, Size>& table, int entries, F32 ratio) {
  I32 place{};
  for (int at = 1; at < entries; ++at) {
    place -= ratio > static_cast<float>(table[at - 1] + table[at]) / 2;
  }
  return place;
}

// The scale with the least squared error, where `nearest` rounds a ratio to a level. The candidates
// put the extreme value at each of `targets`, and are then refitted to the levels that they chose.
template <class Nearest>
TW_INLINE float fit_scale(const float* values, int count, std::span<const float> targets,
                          Nearest nearest) {
  const float extreme = extreme_of(values, count);
  if (!std::isnormal(extreme)) return extreme;
  float best_gain = 0;
  float best_scale = 0;
  for (const float target : targets) {
    F32 products{};
    F32 squares{};
    for (int at = 0; at < count; at += kLanes) {
      const F32 relative = load(values + at) * (1 / extreme);
      const F32 level = nearest(relative * target);
      products = fma(relative, level, products);
      squares = fma(level, level, squares);
    }
    const float product = reduce_sum(products);
    const float scale = product / reduce_sum(squares);
    if (scale * product > best_gain) {
      best_gain = scale * product;
      best_scale = scale;
    }
  }
  return best_scale * extreme;
}

// Count evenly spaced numbers.
template <int Count>
constexpr std::array<float, Count> spaced(float first, float step) {
  std::array<float, Count> numbers{};
  for (int at = 0; at < Count; ++at) numbers[at] = first + step * static_cast<float>(at);
  return numbers;
}

// The scales of a block's groups, as whole multiples of one float16.
template <int Groups>
struct SharedScale {
  // The largest magnitude becomes `extreme_multiple`, and no multiple is beyond `low` or `high`.
  SharedScale(const std::array<float, Groups>& scales, float extreme_multiple, float low,
              float high) {
    float extreme = 0;
    for (const float scale : scales) {
      if (std::abs(scale) > std::abs(extreme) || std::isnan(scale)) extreme = scale;
    }
    unit = Float16(extreme / extreme_multiple);
    for (int group = 0; group < Groups; ++group) {
      const float ratio = scales[group] / static_cast<float>(unit);
      multiples[group] =
          std::isfinite(ratio) ? static_cast<int>(std::rint(std::clamp(ratio, low, high))) : 0;
    }
  }

  float operator[](int group) const {
    return static_cast<float>(unit) * static_cast<float>(multiples[group]);
  }

  Float16 unit;
  std::array<int, Groups> multiples;
};

TW_TARGET_END
