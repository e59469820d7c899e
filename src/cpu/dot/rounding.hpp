// Rounds x to int8, in groups of 32 values with a float32 scale each.
#pragma once

#include "cpu/dot/int8.hpp"
#include "cpu/formats/fit.hpp"

TW_TARGET_BEGIN

// Writes the codes and scales of `count` values to groups that are `stride` bytes apart. NaN or an
// infinity makes the scale NaN. A group too small to have a finite inverse scale becomes zeros.
[[gnu::noinline]] inline void round_to_codes(const float* values, int64_t count, std::byte* groups,
                                             int64_t stride) {
  for (int64_t first = 0; first < count; first += kRoundedValues, groups += stride) {
    auto& group = *reinterpret_cast<RoundedGroup*>(groups);
    const float largest = largest_magnitude(values + first, kRoundedValues);
    const bool is_usable = largest > 1e-36F && largest < kInfinity;
    const float inverse = 127 / largest;
    group.scale = largest < kInfinity ? largest * (1.0F / 127) : NAN;
    TW_UNROLL
    for (int at = 0; at < kRoundedValues; at += kLanes) {
      const F32 code = is_usable ? round(load(values + first + at) * inverse) : F32{};
      store_bits(group.codes + at, narrow_to_bytes(convert<I32>(code)));
    }
  }
}

using SignedBytes16 = Vector<std::int8_t, 16>;

struct SwapNeighbours {
  static constexpr int source(int lane, int /*lanes*/) { return lane ^ 1; }
};

// The sums of the even and of the odd pairs.
TW_INLINE std::array<std::int16_t, 2> sum_pairs(SignedBytes16 codes) {
  using Pairs = Vector<std::int16_t, 8>;
  const auto bits = bit_cast<Vector<std::uint16_t, 8>>(codes);
  Pairs sums = (bit_cast<Pairs>(bits << 8) >> 8) + (bit_cast<Pairs>(bits) >> 8);
  const auto halves = bit_cast<Vector<std::uint64_t, 2>>(sums);
  sums += bit_cast<Pairs>(shuffle<SwapNeighbours>(halves, halves));
  sums += bit_cast<Pairs>(bit_cast<Vector<std::uint64_t, 2>>(sums) >> 32);
  return {sums[0], sums[1]};
}

// For weights whose codes have this middle, with a scale for each GroupValues.
template <class Unit, int GroupValues, int Middle>
void round_for(const float* values, int64_t count, std::byte* row) {
  using Group = typename Unit::Group;
  round_to_codes(values, count, row, sizeof(Group));
  for (Group& group : std::span(reinterpret_cast<Group*>(row), count / kRoundedValues)) {
    CodeSums halves[2];
    TW_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto codes = load_bits<SignedBytes16>(group.codes + 16 * half);
      const auto sums = sum_pairs(codes);
      halves[half] = {sums[0], sums[1]};
      if constexpr (requires { group.signs; }) {
        const auto signs = bit_cast<SignedBytes16>(codes < 0);
        const auto negative = sum_pairs(codes & signs);
        halves[half].negative = negative[0] + negative[1];
        store_bits(group.signs + 16 * half, signs);
        store_bits(group.codes + 16 * half, (codes ^ signs) - signs);
      }
    }
    const CodeSums whole{halves[0].even_pairs + halves[1].even_pairs,
                         halves[0].odd_pairs + halves[1].odd_pairs,
                         halves[0].negative + halves[1].negative};
    group.sum = group.scale * static_cast<float>(whole.all());
    group.starts[0] = Unit::start(GroupValues == 16 ? halves[0] : whole, Middle);
    if (GroupValues == 16) group.starts[1] = Unit::start(halves[1], Middle);
  }
}

TW_TARGET_END
