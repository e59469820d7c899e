#pragma once

#include <concepts>
#include <cstdint>
#include <variant>

#include "tilewright/tensor.hpp"

namespace tilewright {

/// A plain number. Like Python's in PyTorch, it takes on the dtype of the tensors that it meets.
class Scalar {
 public:
  Scalar() = default;
  Scalar(bool value) : Scalar(DType::boolean, value) {}
  template <std::integral T>
  Scalar(T value) : Scalar(DType::i64, static_cast<std::int64_t>(value)) {
    exceeds_int64_ = value > 0 && integer_ < 0;
  }
  template <std::floating_point T>
  Scalar(T value) : dtype_(DType::f64), exceeds_int64_(false), real_(widen(value)) {}

  /// float64, int64 or bool.
  DType dtype() const { return dtype_; }
  double real() const { return dtype_ == DType::f64 ? real_ : static_cast<double>(integer_); }
  /// For int64 and bool.
  std::int64_t integer() const { return integer_; }
  /// Whether it is an unsigned value from 2^63 on. Only arithmetic that wraps takes one.
  bool exceeds_int64() const { return exceeds_int64_; }

 private:
  // A float is converted out of line, where the caller's mode cannot flush a subnormal.
  static double widen(float value);
  static double widen(std::floating_point auto value) { return static_cast<double>(value); }

  Scalar(DType dtype, std::int64_t value) : dtype_(dtype), exceeds_int64_(false), integer_(value) {}

  DType dtype_;
  bool exceeds_int64_;
  union {
    double real_;
    std::int64_t integer_;
  };
};

/// A tensor or a number.
using Operand = std::variant<Scalar, TensorView>;

}  // namespace tilewright
