#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

namespace tilewright {

/// The type of a tensor's elements. An element of q8_0 or q4_0 is one of ggml's blocks, so the last
/// size and all strides count blocks. Only copy, append_kv and attention's k and v take those.
enum class DType : std::uint8_t { f64, f32, f16, bf16, i64, i32, i16, i8, u8, boolean, q8_0, q4_0 };

/// The values in a quantised block.
inline constexpr int kBlockValues = 32;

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
    case DType::q8_0:
      return 2 + kBlockValues;
    case DType::q4_0:
      return 2 + kBlockValues / 2;
    default:
      return 1;
  }
}

constexpr bool is_floating(DType dtype) { return dtype <= DType::bf16; }
constexpr bool is_quantized(DType dtype) { return dtype == DType::q8_0 || dtype == DType::q4_0; }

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
