// PyTorch's type promotion.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "tilewright/dtype.hpp"

namespace tilewright {

// 0 for bool, 1 for integers and 2 for floats.
constexpr int kind_of(DType dtype) {
  return is_floating(dtype) ? 2 : dtype == DType::boolean ? 0 : 1;
}

constexpr DType promote(DType a, DType b) {
  if (a == b) return a;
  if (kind_of(a) != kind_of(b)) return kind_of(a) > kind_of(b) ? a : b;
  if (size_of(a) != size_of(b)) return size_of(a) > size_of(b) ? a : b;
  return is_floating(a) ? DType::f32 : DType::i16;  // float16 with bfloat16; int8 with uint8.
}

// A weaker operand decides the dtype only if it is of a higher kind.
enum class Strength : std::uint8_t { number, zero_dimensional, tensor };

struct ValueType {
  DType dtype;
  Strength strength;
};

constexpr ValueType promote(ValueType a, ValueType b) {
  if (a.strength == b.strength) return {promote(a.dtype, b.dtype), a.strength};
  const ValueType strong = a.strength > b.strength ? a : b;
  const ValueType weak = a.strength > b.strength ? b : a;
  if (kind_of(weak.dtype) <= kind_of(strong.dtype)) return strong;
  const bool is_plain_float = weak.strength == Strength::number && is_floating(weak.dtype);
  return {is_plain_float ? DType::f32 : weak.dtype, strong.strength};
}

}  // namespace tilewright
