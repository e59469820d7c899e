// 256 values in 8 groups: a float16 unit, the high two and the low four bits of each group's
// multiple, then 16 bytes for each group as in q4_0. A code names one of 16 uneven levels.
#pragma once

#include "cpu/formats/fit.hpp"

TW_TARGET_BEGIN

template <>
struct BlockFormat<DType::iq4_xs> {
  static constexpr int kWordsAt = 0;
  static constexpr Codes kCodes{.reach = 127};
  static constexpr std::array kLevels{-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

  TW_INLINE static F32 scale(BlockLanes block, unsigned group) {
    const U32 multiple =
        (block.word(4) >> 4 * group & 15U) | (block.word(0) >> (12 + 2 * group) & 48U);
    return block.half_of_word(0, 0) * (to_float(multiple) - 32);
  }

  TW_INLINE static U32 codes(BlockLanes block, unsigned group, int step) {
    return look_up(kLevels, 0, block.nibbles(8 + 16 * group + step % 4 * 4, step / 4));
  }

  static void encode(const float* values, std::byte* block) {
    static constexpr std::array<float, 20> kTargets{-151, -145, -139, -134, -130, -127, -124,
                                                    -120, -115, -110, -104, 101,  106,  110,
                                                    113,  116,  120,  125,  130,  136};
    const auto place = [](F32 ratio) TW_INLINE_LAMBDA { return nearest_entry(kLevels, 16, ratio); };
    const auto nearest = [&](F32 ratio) TW_INLINE_LAMBDA {
      const U32 level = look_up(kLevels, 0, bit_cast<U32>(place(ratio)));
      return convert<F32>(bit_cast<I32>(level << 24) >> 24);
    };
    std::array<float, 8> fitted{};
    for (int group = 0; group < 8; ++group) {
      fitted[group] = fit_scale(values + 32 * group, 32, kTargets, nearest);
    }
    const SharedScale<8> scales(fitted, -32, -32, 31);
    std::uint32_t high_bits = 0;
    std::uint32_t low_bits = 0;
    for (int group = 0; group < 8; ++group) {
      std::int32_t codes[32];
      find_codes(values + 32 * group, 32, scales[group], codes, place);
      store_nibbles(codes, 16, block + 8 + 16 * group);
      const auto multiple = static_cast<std::uint32_t>(scales.multiples[group] + 32);
      high_bits |= multiple >> 4 << 2 * group;
      low_bits |= (multiple & 15) << 4 * group;
    }
    write_as(block, scales.unit.bits | high_bits << 16);
    write_as(block + 4, low_bits);
  }
};

TW_TARGET_END
