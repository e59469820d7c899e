// ggml's quantised blocks, byte for byte.
#pragma once

#include <array>

#include "core/element.hpp"

namespace tilewright {

// A value is code · scale.
struct Q8Block {
  Float16 scale;
  std::array<std::int8_t, kBlockValues> codes;
};

// A value is (code - 8) · scale. Byte j has value j in its low half and value j + 16 in its high.
struct Q4Block {
  Float16 scale;
  std::array<std::uint8_t, kBlockValues / 2> codes;
};

static_assert(sizeof(Q8Block) == size_of(DType::q8_0) && sizeof(Q4Block) == size_of(DType::q4_0));

template <class T>
inline constexpr bool kIsBlock = std::is_same_v<T, Q8Block> || std::is_same_v<T, Q4Block>;

// Calls visit.template operator()<T>() with the block type of a quantised dtype.
template <class Visitor>
decltype(auto) visit_block(DType dtype, Visitor&& visit) {
  if (dtype == DType::q8_0) return visit.template operator()<Q8Block>();
  return visit.template operator()<Q4Block>();
}

}  // namespace tilewright
