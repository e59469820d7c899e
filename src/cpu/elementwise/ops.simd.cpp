#include "cpu/elementwise/ops.hpp"

#include "cpu/simd/math.hpp"
#include "cpu/simd/store_two.hpp"
#include "ops/elementwise/graph.hpp"

TW_TARGET_BEGIN
namespace {

// Comparisons give all bits set; programs want 1.
template <class V, class Mask>
TW_INLINE V flag(Mask mask) {
  return bit_cast<V>(mask & 1);
}

template <class V>
TW_INLINE V integer_power(V base, V exponent) {
  using Unsigned = Vector<std::make_unsigned_t<LaneOf<V>>>;
  Unsigned square = bit_cast<Unsigned>(base);
  Unsigned result = Unsigned{} + 1;
  // A negative exponent leaves only the powers of 1 and -1, which depend on its last bit.
  for (V left = exponent < 0 ? exponent & 1 : exponent; any(bit_cast<I32>(left != 0)); left >>= 1) {
    result = (left & 1) != 0 ? result * square : result;
    square *= square;
  }
  return ((exponent < 0) & (base != 1) & (base != -1)) ? V{} : bit_cast<V>(result);
}

template <Op Which, class V>
TW_INLINE V compute_float(V a, V b) {
  if constexpr (Which == Op::neg) return -a;
  if constexpr (Which == Op::abs) return magnitude_of(a);
  if constexpr (Which == Op::add) return a + b;
  if constexpr (Which == Op::sub) return a - b;
  if constexpr (Which == Op::mul) return a * b;
  if constexpr (Which == Op::div) return a / b;
  if constexpr (Which == Op::pow) return pow(a, b);
  if constexpr (Which == Op::exp) return exp(a);
  if constexpr (Which == Op::log) return log(a);
  if constexpr (Which == Op::sqrt) return sqrt(a);
  if constexpr (Which == Op::rsqrt) return 1 / sqrt(a);
  if constexpr (Which == Op::tanh) return tanh(a);
  if constexpr (Which == Op::sigmoid) return sigmoid(a);
  if constexpr (Which == Op::silu) return a * sigmoid(a);
  if constexpr (Which == Op::gelu) return gelu(a);
  if constexpr (Which == Op::gelu_tanh) return gelu_tanh(a);
  if constexpr (Which == Op::maximum) return a == a ? max(a, b) : a;
  if constexpr (Which == Op::minimum) return a == a ? min(a, b) : a;
}

// Unsigned arithmetic wraps, where signed overflow would be undefined.
template <Op Which, class V>
TW_INLINE V compute_integer(V a, V b) {
  using Unsigned = Vector<std::make_unsigned_t<LaneOf<V>>>;
  const auto x = bit_cast<Unsigned>(a);
  const auto y = bit_cast<Unsigned>(b);
  if constexpr (Which == Op::neg) return bit_cast<V>(-x);
  if constexpr (Which == Op::abs) return a < 0 ? bit_cast<V>(-x) : a;
  if constexpr (Which == Op::add) return bit_cast<V>(x + y);
  if constexpr (Which == Op::sub) return bit_cast<V>(x - y);
  if constexpr (Which == Op::mul) return bit_cast<V>(x * y);
  if constexpr (Which == Op::pow) return integer_power(a, b);
  if constexpr (Which == Op::maximum) return a > b ? a : b;
  if constexpr (Which == Op::minimum) return a < b ? a : b;
  __builtin_unreachable();  // The other ops are given floats.
}

template <Op Which, class V>
TW_INLINE V compute(V a, V b, V c) {
  if constexpr (Which == Op::where) {
    return bit_cast<decltype(a == a)>(a) != 0 ? b : c;
  } else if constexpr (Which == Op::relu) {
    return a < 0 ? V{} : a;
  } else if constexpr (is_comparison(Which)) {
    if constexpr (Which == Op::eq) return flag<V>(a == b);
    if constexpr (Which == Op::ne) return flag<V>(a != b);
    if constexpr (Which == Op::lt) return flag<V>(a < b);
    if constexpr (Which == Op::le) return flag<V>(a <= b);
    if constexpr (Which == Op::gt) return flag<V>(a > b);
    if constexpr (Which == Op::ge) return flag<V>(a >= b);
  } else if constexpr (std::is_floating_point_v<LaneOf<V>>) {
    return compute_float<Which>(a, b);
  } else {
    return compute_integer<Which>(a, b);
  }
}

template <Op Which, class V>
void run(const std::byte* const* arguments, std::byte* out, int64_t bytes, Stores stores) {
  const std::byte* a = arguments[0];
  const std::byte* b = arguments[std::min(1, arity_of(Which) - 1)];
  const std::byte* c = arguments[arity_of(Which) - 1];
  const auto result_at = [=](int64_t at) TW_INLINE_LAMBDA {
    return compute<Which>(load_bits<V>(a + at), load_bits<V>(b + at), load_bits<V>(c + at));
  };
  const bool streams = std::is_same_v<V, F32> && can_stream(stores, out);
  int64_t at = 0;
  if constexpr (std::is_same_v<V, F32> && Which != Op::pow) {
    // The long functions are bound by latency, unless several vectors go through them side by side.
    constexpr int kTogether = 4;
    for (; at + kTogether * kVectorBytes <= bytes; at += kTogether * kVectorBytes) {
      V results[kTogether];
      TW_UNROLL
      for (int i = 0; i < kTogether; ++i) results[i] = result_at(at + i * kVectorBytes);
      if (streams) {
        prefetch_bytes(a + at, kPrefetchDistance, sizeof(results));
        if (arity_of(Which) > 1) prefetch_bytes(b + at, kPrefetchDistance, sizeof(results));
      }
      TW_UNROLL
      for (int i = 0; i < kTogether; ++i)
        put_bits(out + at + i * kVectorBytes, results[i], streams);
    }
  }
  for (; at < bytes; at += kVectorBytes) put_bits(out + at, result_at(at), streams);
}

template <class V, int... Number>
StripOp look_up(Op op, std::integer_sequence<int, Number...> /*ops*/) {
  static constexpr StripOp kTable[] = {run<static_cast<Op>(Number), V>...};
  return kTable[static_cast<int>(op)];
}

}  // namespace

StripOp strip_op(Op op, DType type) {
  constexpr auto kAll = std::make_integer_sequence<int, static_cast<int>(Op::where) + 1>{};
  if (type == DType::f32) return look_up<F32>(op, kAll);
  if (type == DType::f64) return look_up<F64>(op, kAll);
  return type == DType::i32 ? look_up<I32>(op, kAll) : look_up<Vector<int64_t>>(op, kAll);
}

TW_TARGET_END
