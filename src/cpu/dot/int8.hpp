// The dot units for int8. Each sums the products of a group of codes exactly, so all of them give
// the same bits. A unit says what it keeps of 32 values of x, and how it takes four of them:
//
//   Group                  32 values of x, rounded
//   Sum                    a vector of sums under way
//   weights(codes)         a format's codes as the unit wants them
//   add(sum, weights, x, step)   adds the products with values 4·step to 4·step + 3
//   total(sum)             the 32-bit sum
//   start(x, middle)       what a sum starts from, to make up for the middle of the weights' codes
#pragma once

#include "cpu/formats/format.hpp"

TW_TARGET_BEGIN

inline constexpr int kRoundedValues = 32;

// A value is scale·code, with codes from -127 to 127.
struct RoundedGroup {
  std::int8_t codes[kRoundedValues];
  float scale;
  float sum;               // Of the values.
  std::int32_t starts[2];  // For each group of weights that it meets.
};

// Sums of some codes of x, for one group in each lane. Pairs of codes alternate between the two
// halves of a word.
struct CodeSums {
  I32 even_pairs, odd_pairs, negative;

  TW_INLINE I32 all() const { return even_pairs + odd_pairs; }
};

TW_INLINE U32 broadcast_step(const std::int8_t* bytes, int step) {
  return read_as<std::uint32_t>(bytes + 4 * step) + U32{};
}

// For codes of up to six bits, without an int8 instruction of its own: two operations for each
// step. The sums stay in 16 bits for a whole group. They may wrap on the way, but a group's true
// sum fits once the middle is taken off.
struct NarrowPairs {
  using Group = RoundedGroup;
  using Sum = Vector<std::uint16_t>;
  static constexpr bool kStartsAlways = false;
  static constexpr int kTileRows = 4;

  static constexpr bool serves(Codes codes) {
    return codes.reach * 127 * codes.group / 2 < 1 << 15;
  }

  TW_INLINE static U32 weights(U32 codes) { return codes; }
  TW_INLINE static Sum add(Sum sum, U32 weights, const Group& x, int step) {
    return sum + bit_cast<Sum>(multiply_byte_pairs(weights, broadcast_step(x.codes, step)));
  }
  TW_INLINE static I32 total(Sum sum) { return add_pairs(bit_cast<I16>(sum)); }
  TW_INLINE static I32 start(const CodeSums& x, int middle) {
    return (-middle * x.even_pairs & 0xffff) | -middle * x.odd_pairs * (1 << 16);
  }
};

// For codes that are whole bytes, whose pairs could saturate beside unsigned ones. x gives its
// magnitudes instead, which are at most 127, and inverts the weights where it is negative. That is
// -weight - 1, and the start makes up for the ones. On Zen 3 it is 15% faster than vpsignb.
struct WidePairs {
  struct Group : RoundedGroup {
    std::int8_t signs[kRoundedValues];
  };
  using Sum = I32;
  static constexpr bool kStartsAlways = true;
  static constexpr int kTileRows = 4;

  static constexpr bool serves(Codes /*codes*/) { return true; }

  TW_INLINE static U32 weights(U32 codes) { return codes; }
  TW_INLINE static I32 add(I32 sum, U32 weights, const Group& x, int step) {
    const U32 turned = weights ^ broadcast_step(x.signs, step);
    return sum + add_pairs(multiply_byte_pairs(broadcast_step(x.codes, step), turned));
  }
  TW_INLINE static I32 total(I32 sum) { return sum; }
  TW_INLINE static I32 start(const CodeSums& x, int /*middle*/) { return -x.negative; }
};

// vpdpbusd or sdot: one operation for each step. The first wants unsigned weights, so with Shifts
// signed codes get a middle of 128.
template <bool Shifts>
struct ByteDots {
  using Group = RoundedGroup;
  using Sum = I32;
  static constexpr bool kStartsAlways = Shifts;
  static constexpr int kTileRows = 6;  // 12 integer and 12 float sums in 32 registers.

  static constexpr bool serves(Codes /*codes*/) { return true; }

  TW_INLINE static U32 weights(U32 codes) { return Shifts ? codes ^ 0x80808080U : codes; }
  TW_INLINE static I32 add(I32 sum, U32 weights, const Group& x, int step) {
    return dot_bytes(weights, broadcast_step(x.codes, step), sum);
  }
  TW_INLINE static I32 total(I32 sum) { return sum; }
  TW_INLINE static I32 start(const CodeSums& x, int middle) {
    return (Shifts ? -128 : -middle) * x.all();
  }
};

TW_TARGET_END
