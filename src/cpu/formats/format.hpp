// What a block format supplies. Each is one file in this folder, and ggml's layout byte for byte.
//
// Formats are read from panels: kPanelColumns blocks, interleaved so that every field of a block is
// a vector with one block in each lane. A lane of codes holds four neighbours, which is what the
// CPU's int8 instructions multiply. Products and decoding both go through these functions:
//
//   kWordsAt               where the block's 32-bit words start; its other bytes are one field
//   kCodes                 how codes become values
//   codes(block, group, step)   the codes of values 4·step to 4·step + 3 of a group
//   scale(block, group), and minimum(block, group) if kCodes says so
//   kScaleOfNan            optional: a scale that makes a product NaN
//   encode(values, block)  writes one block
//   load(block, at)        optional: kLanes values of one block, so that attention reads in place
//   row_codes(blocks, vector), row_scales(blocks)   optional, and used only with 16 lanes: the
//                          codes and scales of a row's next 16 blocks, for dot/one_row.hpp
#pragma once

#include <array>

#include "cpu/simd/shuffle.hpp"

TW_TARGET_BEGIN

template <DType Type>
struct BlockFormat;

// A value is scale·(code - middle), or with a minimum, scale·code - minimum.
struct Codes {
  int group = 32;  // The values that share a scale.
  int middle = 0;
  int reach = 0;  // No code is further from the middle.
  bool has_minimum = false;

  // Codes are small unsigned numbers, or else signed bytes.
  constexpr bool are_signed() const { return reach > 64; }
};

inline constexpr int kPanelVectors = 2;
inline constexpr int kPanelColumns = kPanelVectors * kLanes;

// One vector's worth of a panel. Offsets are those of the fields within a single block.
struct BlockLanes {
  const std::byte* panel;
  int vector;

  template <class Field>
  TW_INLINE Field field(std::size_t offset) const {
    return load_bits<Field>(panel + offset * kPanelColumns + vector * sizeof(Field));
  }
  TW_INLINE U32 word(std::size_t offset) const { return field<U32>(offset); }
  TW_INLINE F32 half(std::size_t offset) const { return from_float16(field<U16>(offset)); }
  // A float16 that is the low or high part of a word.
  TW_INLINE F32 half_of_word(std::size_t offset, int part) const {
    return from_float16(narrow(word(offset) >> 16 * part & 0xffffU));
  }
  // `count` bits of each byte of a word, from bit `first` on, as its bits from 4 on.
  TW_INLINE U32 high_bits(std::size_t offset, unsigned first, int count) const {
    const std::uint32_t mask = 0x01010101U * ((1U << count) - 1);
    if (!__builtin_constant_p(first)) return (word(offset) >> first & mask) << 4;
    return (first < 4 ? word(offset) << (4 - first) : word(offset) >> (first - 4)) & mask << 4;
  }
  // The low or high four bits of each byte of a word.
  TW_INLINE U32 nibbles(std::size_t offset, int part) const {
    return word(offset) >> 4 * part & 0x0f0f0f0fU;
  }
};

TW_INLINE F32 to_float(U32 small) { return convert<F32>(bit_cast<I32>(small)); }

// Replaces each byte, which is under 16, by that entry of the table plus `added`.
TW_INLINE U32 look_up(const std::array<int, 16>& table, int added, U32 indices) {
  Vector<std::uint8_t> repeated{};
  TW_UNROLL
  for (int at = 0; at < kVectorBytes; ++at) {
    repeated[at] = static_cast<std::uint8_t>(table[at % 16] + added);
  }
  return shuffle_bytes(bit_cast<U32>(repeated), indices);
}

TW_TARGET_END
