#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

namespace tilewright {

/// ggml's quantised formats: the name, the values in a block, and its bytes.
#define TILEWRIGHT_BLOCK_FORMATS(EACH) \
  EACH(q8_0, 32, 34)                   \
  EACH(q4_0, 32, 18)                   \
  EACH(q5_0, 32, 22)                   \
  EACH(q4_k, 256, 144)                 \
  EACH(q5_k, 256, 176)                 \
  EACH(q6_k, 256, 210)                 \
  EACH(iq4_xs, 256, 136)               \
  EACH(mxfp4, 32, 17)

// clang-format off
/// The type of a tensor's elements. An element of a quantised dtype is one block, so the last size
/// and all strides count blocks. Only copy, append_kv, attention's k and v, and weights take those.
enum class DType : std::uint8_t {
  f64, f32, f16, bf16, i64, i32, i16, i8, u8, boolean,
#define TILEWRIGHT_NAME(name, values, bytes) name,
  TILEWRIGHT_BLOCK_FORMATS(TILEWRIGHT_NAME)
#undef TILEWRIGHT_NAME
};
// clang-format on

/// The values in a block of q8_0 or q4_0.
inline constexpr int kBlockValues = 32;

/// The values in one element: 1, unless the dtype is quantised.
constexpr int values_in(DType dtype) {
#define TILEWRIGHT_VALUES(name, values, bytes) \
  if (dtype == DType::name) return values;
  TILEWRIGHT_BLOCK_FORMATS(TILEWRIGHT_VALUES)
#undef TILEWRIGHT_VALUES
  return 1;
}

/// The bytes in one element.
constexpr std::int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::i64:
      return 8;
    case DType::f32:
    case DType::i32:
      return 4;
    case DType::f16:
    case DType::bf16:
    case DType::i16:
      return 2;
#define TILEWRIGHT_BYTES(name, values, bytes) \
  case DType::name:                           \
    return bytes;
      TILEWRIGHT_BLOCK_FORMATS(TILEWRIGHT_BYTES)
#undef TILEWRIGHT_BYTES
    default:
      return 1;
  }
}

constexpr bool is_floating(DType dtype) { return dtype <= DType::bf16; }
constexpr bool is_quantized(DType dtype) { return values_in(dtype) > 1; }

/// The name that NumPy and PyTorch use, such as "float32".
std::string_view name_of(DType dtype);

/// The dtype of a built-in C++ type.
template <class T>
constexpr DType dtype_of() {
  using Plain = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<Plain, double>) {
    return DType::f64;
  } else if constexpr (std::is_same_v<Plain, float>) {
    return DType::f32;
  } else if constexpr (std::is_same_v<Plain, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<Plain, std::uint8_t>) {
    return DType::u8;
  } else {
    static_assert(std::is_integral_v<Plain> && std::is_signed_v<Plain>, "no dtype for this type");
    if (sizeof(Plain) > 2) return sizeof(Plain) == 8 ? DType::i64 : DType::i32;
    return sizeof(Plain) == 2 ? DType::i16 : DType::i8;
  }
}

}  // namespace tilewright
