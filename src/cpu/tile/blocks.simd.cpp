#include "cpu/tile/blocks.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/simd/math.hpp"
#include "cpu/simd/shuffle.hpp"

TW_TARGET_BEGIN
namespace {

// NaN if any value is.
TW_INLINE float largest_magnitude(const float* values) {
  F32 largest{};
  I32 has_nan{};
  for (int at = 0; at < kBlockValues; at += kLanes) {
    const F32 value = load(values + at);
    largest = max(magnitude_of(value), largest);
    has_nan |= value != value;
  }
  return any(has_nan) ? NAN : reduce_max(largest);
}

// Gives each vector of values / scale to `code_of`, and returns the codes. A scale that has no
// finite inverse is stored as zero, infinity or NaN, so its codes don't matter: they get that of 0.
template <class CodeOf>
TW_INLINE void encode(const float* values, float scale, std::int32_t* codes, CodeOf code_of) {
  const float inverse = 1 / scale;
  const bool is_usable = std::isfinite(scale) && std::isfinite(inverse);
  for (int at = 0; at < kBlockValues; at += kLanes) {
    store_bits(codes + at, code_of(is_usable ? load(values + at) * inverse : F32{}));
  }
}

TW_INLINE void quantize(const float* values, Q8Block& block) {
  const float scale = largest_magnitude(values) / 127;
  std::int32_t codes[kBlockValues];
  encode(values, scale, codes, [](F32 ratio) TW_INLINE_LAMBDA {
    // Halves round away from zero.
    const I32 whole = convert<I32>(ratio);
    return whole + convert<I32>((ratio - convert<F32>(whole)) * 2);
  });
  block.scale = Float16(scale);
  for (int at = 0; at < kBlockValues; ++at) block.codes[at] = static_cast<std::int8_t>(codes[at]);
}

TW_INLINE void quantize(const float* values, Q4Block& block) {
  const float largest = largest_magnitude(values);
  // The first of equal magnitudes gives the sign.
  F32 first = splat(-kBlockValues);
  for (int at = 0; at < kBlockValues; at += kLanes) {
    const F32 place = lane_numbers() + static_cast<float>(at);
    first = magnitude_of(load(values + at)) == largest ? max(-place, first) : first;
  }
  const float scale = (std::isnan(largest) ? largest : values[-int(reduce_max(first))]) / -8;
  std::int32_t codes[kBlockValues];
  encode(values, scale, codes,
         [](F32 ratio) TW_INLINE_LAMBDA { return convert<I32>(min(ratio + 8.5F, splat(15))); });
  block.scale = Float16(scale);
  constexpr int kHalf = kBlockValues / 2;
  for (int at = 0; at < kHalf; ++at) {
    block.codes[at] = static_cast<std::uint8_t>(codes[at] | codes[at + kHalf] << 4);
  }
}

}  // namespace

void load_blocks(const std::byte* blocks, int64_t block_stride, DType dtype, int64_t count,
                 float* values) {
  visit_block(dtype, [=]<class Block>() {
    for (int64_t index = 0; index < count / kBlockValues; ++index) {
      const auto& block = *reinterpret_cast<const Block*>(blocks + index * block_stride);
      F32 parts[kBlockValues / kLanes];
      TW_UNROLL
      for (int at = 0; at < kBlockValues; at += kLanes) parts[at / kLanes] = load_within(block, at);
      TW_UNROLL
      for (int at = 0; at < kBlockValues; at += kLanes) {
        store(values + index * kBlockValues + at, parts[at / kLanes]);
      }
    }
  });
}

void store_blocks(const float* values, int64_t count, std::byte* blocks, int64_t block_stride,
                  DType dtype) {
  visit_block(dtype, [=]<class Block>() {
    for (int64_t index = 0; index < count / kBlockValues; ++index) {
      quantize(values + index * kBlockValues,
               *reinterpret_cast<Block*>(blocks + index * block_stride));
    }
  });
}

TW_TARGET_END
