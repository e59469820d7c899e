#pragma once

#include <span>

#include "core/loop_nest.hpp"
#include "tilewright/elementwise.hpp"

namespace tilewright {

// The type that values of a dtype are computed in.
constexpr DType compute_type(DType dtype) {
  if (size_of(dtype) == 8) return dtype;
  return is_floating(dtype) ? DType::f32 : DType::i32;
}

// One step of a typed program. Its value is held in compute_type(dtype).
struct Instruction {
  enum class Kind : std::uint8_t {
    load,          // Tensor arguments[0] of the problem.
    constant,      // Already rounded.
    cast,          // Converts arguments[0] to dtype, which rounds or wraps it.
    checked_cast,  // The same for an integer that all elements share. It fails rather than wrap.
    apply,         // The op on arguments of one compute type. Conditions are 0 or 1, and as wide.
    functor,       // The problem's functor on the values in its `functor_arguments`.
  };

  Kind kind;
  Op op;
  DType dtype;
  std::uint8_t arity;  // How many arguments are earlier instructions.
  std::int16_t arguments[3];
  Scalar constant;
};

// An op brings at most three conversions and one wrap with it.
inline constexpr int kMaxInstructions = 5 * kMaxFusedOps + kMaxFusedTensors;

// One pass over memory, checked: all that a back end needs to run any expression.
struct ElementwiseProblem {
  Dims shape;
  std::span<const TensorView* const> tensors;  // The outputs, then the inputs; all broadcast.
  std::span<const Instruction> program;
  std::span<const std::int16_t> results;  // For each output, the instruction to convert and store.
  const detail::StripFunctor* functor = nullptr;
  std::span<const std::int16_t> functor_arguments{};
  bool in_place = false;  // Some output is exactly some input.
};

struct CopyProblem {
  TensorView source;  // It broadcasts to the destination.
  TensorView destination;

  bool is_idle() const {
    return source.dtype == destination.dtype && same_elements(source, destination);
  }
};

}  // namespace tilewright
