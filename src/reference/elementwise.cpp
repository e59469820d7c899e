#include <vector>

#include "reference/reference.hpp"

namespace tilewright::reference {
namespace {

Number wrapped(std::uint64_t value) {
  return static_cast<Number>(static_cast<std::int64_t>(value));
}

Number compute_wrapping(Op op, std::int64_t a, std::int64_t b) {
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  if (op == Op::add) return wrapped(x + y);
  if (op == Op::sub) return wrapped(x - y);
  if (op == Op::mul) return wrapped(x * y);
  if (op == Op::neg) return wrapped(-x);
  if (op == Op::abs) return wrapped(a < 0 ? -x : x);
  if (b < 0 && a != 1 && a != -1) return 0;
  std::uint64_t power = 1;
  for (std::int64_t i = 0; i < std::abs(b); ++i) power *= x;
  return wrapped(power);
}

}  // namespace

Number compute(Op op, bool is_integer, Number a, Number b, Number c) {
  const std::array wrapping{Op::add, Op::sub, Op::mul, Op::neg, Op::abs, Op::pow};
  if (is_integer && std::ranges::count(wrapping, op) > 0) {
    return compute_wrapping(op, static_cast<std::int64_t>(a), static_cast<std::int64_t>(b));
  }
  const auto sigmoid = [](Number x) { return 1 / (1 + std::exp(-x)); };
  // clang-format off
  switch (op) {
    case Op::neg: return -a;
    case Op::abs: return std::abs(a);
    case Op::exp: return std::exp(a);
    case Op::log: return std::log(a);
    case Op::sqrt: return std::sqrt(a);
    case Op::rsqrt: return 1 / std::sqrt(a);
    case Op::tanh: return std::tanh(a);
    case Op::sigmoid: return sigmoid(a);
    case Op::relu: return a < 0 ? 0 : a;
    case Op::silu: return a * sigmoid(a);
    case Op::gelu: return a * std::erfc(-a / std::sqrt(2.0L)) / 2;
    case Op::gelu_tanh: return a * sigmoid(std::sqrt(8 / std::acos(-1.0L)) * (a + 0.044715L * a * a * a));
    case Op::add: return a + b;
    case Op::sub: return a - b;
    case Op::mul: return a * b;
    case Op::div: return a / b;
    case Op::pow: return std::pow(a, b);
    case Op::maximum: return std::isnan(a) || a > b ? a : b;
    case Op::minimum: return std::isnan(a) || a < b ? a : b;
    case Op::eq: return a == b;
    case Op::ne: return a != b;
    case Op::lt: return a < b;
    case Op::le: return a <= b;
    case Op::gt: return a > b;
    case Op::ge: return a >= b;
    case Op::where: return a != 0 ? b : c;
  }
  // clang-format on
  return NAN;
}

void map(const Formula& formula, std::span<const TensorView> inputs, const TensorView& out) {
  std::vector<Number> values(std::max<std::size_t>(inputs.size(), 3));
  for_each_element(out.sizes, [&](const Dims& at) {
    for (std::size_t i = 0; i < inputs.size(); ++i) values[i] = get<Number>(inputs[i], at);
    put(out, at, formula(values));
  });
}

}  // namespace tilewright::reference
