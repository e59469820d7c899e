// The elementwise ops on one value.
#pragma once

#include "cuda/tile/elements.cuh"

namespace tilewright::cuda {

template <class T>
TW_DEVICE T sigmoid(T x) {
  const T decay = exp(-fabs(x));
  return (x < 0 ? decay : 1) / (decay + 1);
}

// The ops whose code is long. They are called, so that it is not repeated for every lane.
template <class T>
TW_OUT_OF_LINE T compute_slowly(Op op, T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b < 0 && a != 1 && a != -1) return 0;
    std::make_unsigned_t<T> square = a;
    std::make_unsigned_t<T> result = 1;
    for (T left = b < 0 ? b & 1 : b; left != 0; left >>= 1) {
      if ((left & 1) != 0) result *= square;
      square *= square;
    }
    return static_cast<T>(result);
  } else {
    constexpr double kSlope = 1.5957691216057308;  // 2·√(2/π)
    // clang-format off
    switch (op) {
      case Op::exp: return exp(a);
      case Op::log: return log(a);
      case Op::sqrt: return sqrt(a);
      case Op::rsqrt: return 1 / sqrt(a);
      case Op::tanh: return tanh(a);
      case Op::sigmoid: return sigmoid(a);
      case Op::silu: return a * sigmoid(a);
      case Op::gelu: return a * (erfc(a * T(-0.7071067811865476)) / 2);
      case Op::gelu_tanh: return a * sigmoid(a * (a * a * T(kSlope * 0.044715) + T(kSlope)));
      case Op::div: return a / b;
      // powf may be 4 units in the last place out.
      default: return static_cast<T>(pow(double{a}, double{b}));
    }
    // clang-format on
  }
}

// Calls apply(function) with the op as a function of two values of type T. Comparisons give bool.
template <class T, class Apply>
TW_DEVICE void visit_op(Op op, Apply apply) {
  // Unsigned arithmetic wraps, where signed overflow would be undefined.
  using Wrapping = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                               std::type_identity<T>>::type;
  // clang-format off
  switch (op) {
    case Op::add: return apply([](T a, T b) { return T(Wrapping(a) + Wrapping(b)); });
    case Op::sub: return apply([](T a, T b) { return T(Wrapping(a) - Wrapping(b)); });
    case Op::mul: return apply([](T a, T b) { return T(Wrapping(a) * Wrapping(b)); });
    case Op::neg: return apply([](T a, T) { return T(-Wrapping(a)); });
    case Op::abs: return apply([](T a, T) { return a <= 0 ? T(0 - Wrapping(a)) : a; });
    case Op::relu: return apply([](T a, T) { return a < 0 ? T{0} : a; });
    case Op::maximum: return apply([](T a, T b) { return a != a || a > b ? a : b; });
    case Op::minimum: return apply([](T a, T b) { return a != a || a < b ? a : b; });
    case Op::eq: return apply([](T a, T b) { return a == b; });
    case Op::ne: return apply([](T a, T b) { return a != b; });
    case Op::lt: return apply([](T a, T b) { return a < b; });
    case Op::le: return apply([](T a, T b) { return a <= b; });
    case Op::gt: return apply([](T a, T b) { return a > b; });
    case Op::ge: return apply([](T a, T b) { return a >= b; });
    default: return apply([op](T a, T b) { return compute_slowly(op, a, b); });
  }
  // clang-format on
}

}  // namespace tilewright::cuda
