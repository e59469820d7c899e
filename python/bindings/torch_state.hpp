// What a call must know of PyTorch's thread and of each tensor, beyond its layout.
#pragma once

#include <array>
#include <cstdint>

#include "frameworks.hpp"

namespace tilewright::python::torch {

// The stable C interface lacks these questions, and through Python they cost as much as the rest
// of a small call. So they go to PyTorch's C++ functions where a release exports them all under
// the names, and so the signatures, that are known here.
class State {
 public:
  explicit State(nb::handle torch);

  // Whether a tracer, a transform or a dispatch mode expects to see every op.
  bool is_observed() const;

  bool requires_grad(nb::handle tensor) const;
  bool is_negated(nb::handle tensor) const;
  // Tells autograd that a tensor was changed in place.
  void mark_written(nb::handle tensor) const;

 private:
  struct Native {
    // An at::Tensor is one pointer, to its TensorImpl.
    using Tensor = void* const;

    bool (*includes_key)(std::uint16_t key);
    bool (*requires_grad)(const void* implementation);
    bool (*is_neg)(Tensor&);
    bool (*is_inference)(Tensor&);
    void (*bump_version)(Tensor&);
  };

  static std::optional<Native> find_native(nb::handle torch);
  static Native::Tensor& unwrap(nb::handle tensor);

  std::optional<Native> native_;
  nb::object includes_key_, increment_version_;
  std::array<nb::object, 4> observer_keys_;
  std::array<std::uint16_t, 4> observer_codes_{};
};

}  // namespace tilewright::python::torch
