// Elementwise ops with NumPy's broadcasting and PyTorch's type promotion. Each comes in two forms:
// one computes into `out`, and one builds an Expr.
#pragma once

#include <optional>
#include <utility>

#include "tilewright/expression.hpp"

namespace tilewright {

/// Computes one op. Op::add and Op::mul take two to eight operands, from the left.
void apply(Op op, std::span<const Operand> operands, const TensorView& out,
           Context& context = default_context());

/// The dtype and shape that apply gives.
TensorSpec result_of(Op op, std::span<const Operand> operands);

#define TILEWRIGHT_UNARY(name)                                \
  inline Expr name(const Expr& x) { return {Op::name, {x}}; } \
  inline void name(const Operand& x, const TensorView& out,   \
                   Context& context = default_context()) {    \
    apply(Op::name, {&x, 1}, out, context);                   \
  }
#define TILEWRIGHT_BINARY(name)                                                 \
  inline Expr name(const Expr& a, const Expr& b) { return {Op::name, {a, b}}; } \
  inline void name(const Operand& a, const Operand& b, const TensorView& out,   \
                   Context& context = default_context()) {                      \
    apply(Op::name, std::array{a, b}, out, context);                            \
  }
#define TILEWRIGHT_OPERATOR(name, symbol) \
  TILEWRIGHT_BINARY(name)                 \
  inline Expr operator symbol(const Expr& a, const Expr& b) { return name(a, b); }

TILEWRIGHT_UNARY(neg)
TILEWRIGHT_UNARY(abs)
TILEWRIGHT_UNARY(exp)
TILEWRIGHT_UNARY(log)
TILEWRIGHT_UNARY(sqrt)
TILEWRIGHT_UNARY(rsqrt)
TILEWRIGHT_UNARY(tanh)
TILEWRIGHT_UNARY(sigmoid)
TILEWRIGHT_UNARY(relu)
TILEWRIGHT_UNARY(silu)
TILEWRIGHT_UNARY(gelu)
TILEWRIGHT_UNARY(gelu_tanh)
TILEWRIGHT_OPERATOR(add, +)
TILEWRIGHT_OPERATOR(sub, -)
TILEWRIGHT_OPERATOR(mul, *)
TILEWRIGHT_OPERATOR(div, /)
TILEWRIGHT_OPERATOR(lt, <)
TILEWRIGHT_OPERATOR(le, <=)
TILEWRIGHT_OPERATOR(gt, >)
TILEWRIGHT_OPERATOR(ge, >=)
TILEWRIGHT_BINARY(eq)
TILEWRIGHT_BINARY(ne)
TILEWRIGHT_BINARY(pow)
TILEWRIGHT_BINARY(maximum)
TILEWRIGHT_BINARY(minimum)

#undef TILEWRIGHT_UNARY
#undef TILEWRIGHT_BINARY
#undef TILEWRIGHT_OPERATOR

inline Expr operator-(const Expr& x) { return neg(x); }

inline void add(std::initializer_list<Operand> operands, const TensorView& out,
                Context& context = default_context()) {
  apply(Op::add, operands, out, context);
}

inline void mul(std::initializer_list<Operand> operands, const TensorView& out,
                Context& context = default_context()) {
  apply(Op::mul, operands, out, context);
}

inline Expr where(const Expr& condition, const Expr& a, const Expr& b) {
  return {Op::where, {condition, a, b}};
}

inline void where(const Operand& condition, const Operand& a, const Operand& b,
                  const TensorView& out, Context& context = default_context()) {
  apply(Op::where, std::array{condition, a, b}, out, context);
}

inline Expr clamp(const Expr& x, const Expr& low, const Expr& high) {
  return minimum(maximum(x, low), high);
}

void clamp(const Operand& x, const Operand& low, const Operand& high, const TensorView& out,
           Context& context = default_context());

namespace detail {

struct StripFunctor {
  DType dtype;
  void (*call)(const void* functor, const void* const* inputs, void* out, std::int64_t count);
  const void* functor;
};

void map_strips(const StripFunctor& functor, std::span<const TensorView> inputs,
                const TensorView& out, Context& context);

}  // namespace detail

/// out = functor(inputs...) for each element, on the CPU. Inputs are broadcast to out's shape and
/// converted to T: float, double, int32_t or int64_t. The functor runs on several threads at once.
/// If it throws, so does map, and out is partly written.
template <class T, class Functor, std::size_t Count>
void map(const Functor& functor, const TensorView (&inputs)[Count], const TensorView& out,
         Context& context = default_context()) {
  static_assert(sizeof(T) >= 4, "T must be float, double, int32_t or int64_t");
  const auto call = [](const void* self, const void* const* strips, void* to, std::int64_t count) {
    [&]<std::size_t... Input>(std::index_sequence<Input...>) {
      const std::array from{static_cast<const T*>(strips[Input])...};
      for (std::int64_t i = 0; i < count; ++i) {
        static_cast<T*>(to)[i] = (*static_cast<const Functor*>(self))(from[Input][i]...);
      }
    }(std::make_index_sequence<Count>{});
  };
  detail::map_strips({dtype_of<T>(), call, &functor}, inputs, out, context);
}

}  // namespace tilewright
