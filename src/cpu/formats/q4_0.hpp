// 32 values: a float16 scale, then 16 bytes. Byte j has code j in its low half and j + 16 above.
#pragma once

#include "cpu/formats/fit.hpp"

TW_TARGET_BEGIN

template <>
struct BlockFormat<DType::q4_0> {
  static constexpr int kWordsAt = 2;
  static constexpr Codes kCodes{.middle = 8, .reach = 8};

  TW_INLINE static F32 scale(BlockLanes block, unsigned /*group*/) { return block.half(0); }
  TW_INLINE static U32 codes(BlockLanes block, unsigned /*group*/, int step) {
    return block.nibbles(2 + step % 4 * 4, step / 4);
  }

  TW_INLINE static F32 load(const std::byte* block, int64_t at) {
    const F32 scale = from_float16(U16{} + read_as<std::uint16_t>(block));
    const U32 pairs = zero_extend(load_bits<U8>(block + 2 + (at & 15)));
    const U32 codes = pairs >> (U32{} + static_cast<std::uint32_t>((at & 16) >> 2)) & 15U;
    return convert<F32>(bit_cast<I32>(codes) - 8) * scale;
  }

  TW_INLINE static void encode(const float* values, std::byte* block) {
    const float scale = extreme_of(values, 32) / -8;
    std::int32_t codes[32];
    find_codes(values, 32, scale, codes, [](F32 ratio) TW_INLINE_LAMBDA {
      return convert<I32>(min(ratio + 8.5F, splat(15)));
    });
    write_as(block, Float16(scale));
    store_nibbles(codes, 16, block + 2);
  }
};

TW_TARGET_END
