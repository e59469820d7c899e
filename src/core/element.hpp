// From a run-time dtype to the C++ type that stores it.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/half.hpp"
#include "tilewright/dtype.hpp"

namespace tilewright {

// A stored boolean. Any byte but zero is true, which C++'s bool does not promise.
struct Bool {
  std::uint8_t byte;
};

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// Whether a number is one of the dtypes. They run from 0 without a gap.
constexpr bool is_known(DType dtype) { return dtype <= DType::boolean || is_quantized(dtype); }

// What an element's address must be a multiple of. Blocks hold nothing wider than a float16.
constexpr std::int64_t alignment_of(DType dtype) {
  return is_quantized(dtype) ? 2 - size_of(dtype) % 2 : size_of(dtype);
}

constexpr bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }

// Calls visit.template operator()<T>() with the storage type of float32, float16 or bfloat16.
template <class Visitor>
constexpr decltype(auto) visit_narrow_float(DType dtype, Visitor&& visit) {
  if (dtype == DType::f16) return visit.template operator()<Float16>();
  if (dtype == DType::bf16) return visit.template operator()<BFloat16>();
  return visit.template operator()<float>();
}

// The same for every dtype.
template <class Visitor>
constexpr decltype(auto) visit_dtype(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::f64:
      return visit.template operator()<double>();
    case DType::i64:
      return visit.template operator()<std::int64_t>();
    case DType::i32:
      return visit.template operator()<std::int32_t>();
    case DType::i16:
      return visit.template operator()<std::int16_t>();
    case DType::i8:
      return visit.template operator()<std::int8_t>();
    case DType::u8:
      return visit.template operator()<std::uint8_t>();
    case DType::boolean:
      return visit.template operator()<Bool>();
    default:
      return visit_narrow_float(dtype, visit);
  }
}

// The same with an unsigned integer of 1, 2, 4 or 8 bytes, for code that only moves elements.
template <class Visitor>
constexpr decltype(auto) visit_size(std::int64_t bytes, Visitor&& visit) {
  if (bytes == 1) return visit.template operator()<std::uint8_t>();
  if (bytes == 2) return visit.template operator()<std::uint16_t>();
  if (bytes == 4) return visit.template operator()<std::uint32_t>();
  return visit.template operator()<std::uint64_t>();
}

template <class T>
T read_as(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
void write_as(void* address, T value) {
  std::memcpy(address, &value, sizeof(T));
}

// One element of any dtype, converted to Number.
template <class Number>
Number read_number(const void* address, DType dtype) {
  return visit_dtype(dtype, [address]<class T>() {
    const T value = read_as<T>(address);
    if constexpr (kIsHalf<T>) {
      return static_cast<Number>(static_cast<float>(value));
    } else if constexpr (std::is_same_v<T, Bool>) {
      return static_cast<Number>(value.byte != 0);
    } else {
      return static_cast<Number>(value);
    }
  });
}

}  // namespace tilewright
