#include "ops/refusal.hpp"

namespace tilewright {

Refusal Refusal::of(const Error& error) {
  if (dynamic_cast<const ValueError*>(&error) != nullptr) return {Kind::value, error.what()};
  if (dynamic_cast<const TypeError*>(&error) != nullptr) return {Kind::type, error.what()};
  if (dynamic_cast<const IndexError*>(&error) != nullptr) return {Kind::index, error.what()};
  return {Kind::unsupported, error.what()};
}

void Refusal::raise() const {
  if (kind == Kind::value) throw ValueError(message);
  if (kind == Kind::type) throw TypeError(message);
  if (kind == Kind::index) throw IndexError(message);
  throw NotImplementedError(message);
}

}  // namespace tilewright
