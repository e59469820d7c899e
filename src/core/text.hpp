// Builds messages: concat("got ", sizes, " of ", dtype).
#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "tilewright/tensor.hpp"

namespace tilewright {

std::string to_text(std::string_view text);
std::string to_text(double value);
std::string to_text(const Dims& dims);
std::string to_text(DType dtype);
std::string to_text(Device device);

template <std::integral T>
std::string to_text(T value) {
  return std::to_string(value);
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  ((text += to_text(parts)), ...);
  return text;
}

// Throws ErrorType with the message "op: parts...".
template <class ErrorType, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view op, const Parts&... parts) {
  throw ErrorType(concat(op, ": ", parts...));
}

}  // namespace tilewright
