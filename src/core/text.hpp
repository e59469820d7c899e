// Builds messages: concat("got ", sizes, " of ", dtype).
#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "tilewright/tensor.hpp"

namespace tilewright {

// One part of a message. All the work is out of line, which keeps callers quick to compile.
class Text {
 public:
  Text(std::string_view text);
  Text(const char* text);
  Text(const std::string& text);
  Text(double value);
  Text(std::int64_t value);
  Text(const Dims& dims);
  Text(DType dtype);
  Text(Device device);
  Text(std::integral auto value) : Text(static_cast<std::int64_t>(value)) {}
  ~Text();

  static std::string join(std::initializer_list<Text> parts);

 private:
  std::string text_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  return Text::join({parts...});
}

// Throws ErrorType with the message "op: parts...".
template <class ErrorType, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(std::string_view op, const Parts&... parts) {
  throw ErrorType(concat(op, ": ", parts...));
}

}  // namespace tilewright
