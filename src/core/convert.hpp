// Converts one element between any two storage types, by the rules in tilewright/copy.hpp.
// There are no branches that a compiler could not turn into selects, so loops over these vectorise.
#pragma once

#include <limits>
#include <string_view>

#include "core/element.hpp"
#include "tilewright/scalar.hpp"

namespace tilewright {

// A float32 that rounds to a 16-bit float as `value` itself would. Rounding twice is harmless if
// the first step goes to the neighbour with an odd mantissa.
template <class From>
[[gnu::always_inline]] TW_PORTABLE inline float round_to_odd(From value) {
  if constexpr (std::is_same_v<From, std::int64_t>) {
    const bool is_exact_in_double = value > -(std::int64_t{1} << 53) && value < std::int64_t{1}
                                                                                    << 53;
    const std::int64_t shortened = (value | ((value & 0x7ff) + 0x7ff)) & ~std::int64_t{0x7ff};
    return round_to_odd(static_cast<double>(is_exact_in_double ? value : shortened));
  } else if constexpr (std::is_same_v<From, double> || std::is_same_v<From, std::int32_t>) {
    const auto exact = static_cast<double>(value);
    const auto nearest = static_cast<float>(exact);
    const std::uint32_t overshot = std::fabs(nearest) > std::fabs(exact) ? 1 : 0;
    const std::uint32_t inexact = nearest != exact ? 1 : 0;
    return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - overshot) | inexact);
  } else {
    return static_cast<float>(value);
  }
}

template <class To, class From>
[[gnu::always_inline]] TW_PORTABLE inline To convert_element(From value) {
  if constexpr (std::is_same_v<From, Bool>) {
    return convert_element<To>(static_cast<std::uint8_t>(value.byte != 0));
  } else if constexpr (kIsHalf<From>) {
    return convert_element<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, Bool>) {
    return {static_cast<std::uint8_t>(value != 0)};
  } else if constexpr (kIsHalf<To>) {
    return To(round_to_odd(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Whole = std::conditional_t<sizeof(To) == 8, std::int64_t, std::int32_t>;
    constexpr auto kLowest = static_cast<From>(std::numeric_limits<Whole>::min());
    return static_cast<To>(static_cast<Whole>(std::fabs(value) < -kLowest ? value : kLowest));
  } else {
    return static_cast<To>(value);
  }
}

// Stores a scalar as one element of a dtype.
void write_scalar(void* address, DType dtype, Scalar value);

// The scalar after a trip through a dtype.
Scalar round_scalar(Scalar value, DType dtype);

// Throws the ValueError for an operand that an integer dtype cannot hold.
[[noreturn]] void refuse_misfit(std::string_view op, std::int64_t value, DType dtype);

}  // namespace tilewright
