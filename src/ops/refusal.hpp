#pragma once

#include <cstdint>
#include <string>

#include "tilewright/error.hpp"

namespace tilewright {

// Why a call cannot be made. Programs look at the kind, and the message is for people.
struct Refusal {
  enum class Kind : std::uint8_t {
    value,
    type,
    index,
    unsupported,  // The call is valid, but its device has no kernel for it.
  };

  static Refusal of(const Error& error);

  // Throws the Error of its kind.
  [[noreturn]] void raise() const;

  Kind kind;
  std::string message;
};

}  // namespace tilewright
