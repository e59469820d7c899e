// 32 values: a float16 scale, then a signed byte for each.
#pragma once

#include "cpu/formats/fit.hpp"

TW_TARGET_BEGIN

template <>
struct BlockFormat<DType::q8_0> {
  static constexpr int kWordsAt = 2;
  static constexpr Codes kCodes{.reach = 128};

  TW_INLINE static F32 scale(BlockLanes block, unsigned /*group*/) { return block.half(0); }
  TW_INLINE static U32 codes(BlockLanes block, unsigned /*group*/, int step) {
    return block.word(2 + 4 * step);
  }

  TW_INLINE static F32 load(const std::byte* block, int64_t at) {
    const F32 scale = from_float16(U16{} + read_as<std::uint16_t>(block));
    return convert<F32>(sign_extend(load_bits<U8>(block + 2 + at))) * scale;
  }

  TW_INLINE static void encode(const float* values, std::byte* block) {
    const float scale = largest_magnitude(values, 32) / 127;
    std::int32_t codes[32];
    find_codes(values, 32, scale, codes, [](F32 ratio) TW_INLINE_LAMBDA {
      // Halves round away from zero.
      const I32 whole = convert<I32>(ratio);
      return whole + convert<I32>((ratio - convert<F32>(whole)) * 2);
    });
    write_as(block, Float16(scale));
    for (int at = 0; at < 32; ++at) block[2 + at] = static_cast<std::byte>(codes[at]);
  }
};

TW_TARGET_END
