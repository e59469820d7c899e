// The cases of the matmul family.

#include "conformance/harness.hpp"
#include "reference/reference.hpp"

namespace tilewright::conformance {
namespace {

constexpr std::array kDTypes{DType::f32, DType::f16, DType::bf16};

// Goes through linear where b is one matrix, and otherwise through matmul.
void check_product(Harness& harness, const GuardedTensor& a, const GuardedTensor& b,
                   const std::optional<TensorView>& bias, const GuardedTensor& out) {
  const TensorView& result = out.view();
  const GuardedTensor expected = harness.tensor(DType::f64, result.sizes, Layout::contiguous);
  reference::matmul(a, b, bias, expected);
  // Terms are within ±1, so float32 sums err by about k·2⁻²⁴.
  const auto k = static_cast<double>(a.view().sizes[a.view().rank() - 1]);
  harness.check("matmul", "product" + describe(std::array{a.view(), b.view(), result}),
                {{out, expected, {2e-7 * (k + 2), rounding_error(result.dtype)}}},
                [&](Context& context) {
                  b.view().rank() == 2 ? linear(a, transpose(b, 0, 1), bias, out, context)
                                       : matmul(a, b, out, context);
                });
}

void check_shape(Harness& harness, DType dtype, const Dims& batch, int64_t m, int64_t n,
                 int64_t k) {
  Random& random = harness.random();
  const auto factor = [&](const Dims& sizes) {
    const Layout layout = random.chance(0.5) ? Layout::permuted : random_layout(random);
    return harness.uniform(dtype, sizes, -1, 1, layout);
  };
  const Dims sizes = append(batch, {m, n});
  const GuardedTensor b = factor(append(harness.broadcastable(batch), {k, n}));
  const GuardedTensor bias = harness.uniform(dtype, harness.broadcastable(sizes), -1, 1);
  const bool has_bias = b.view().rank() == 2 && random.chance(0.6);
  check_product(harness, factor(append(batch, {m, k})), b,
                has_bias ? std::optional(bias.view()) : std::nullopt, harness.tensor(dtype, sizes));
}

}  // namespace

void check_weights(Harness& harness);

void check_matmul(Harness& harness) {
  check_weights(harness);
  Random& random = harness.random();
  for (int i = 0; i < harness.cases(240); ++i) {
    const auto side = [&] { return random.between(1, random.pick({1, 9, 40, 70})); };
    const Dims batch = random.pick<Dims>({{}, {}, {1}, {3}, {2, 2}, {1, 2, 1, 1, 1, 2}});
    const int64_t m = side();
    const int64_t n = side();
    check_shape(harness, kDTypes[i % 3], batch, m, n, random.chance(0.05) ? 0 : side());
  }
  // More tiny products than lie side by side.
  for (int i = 0; i < harness.cases(15); ++i) {
    const auto side = [&] { return random.between(1, 4); };
    const int64_t m = side();
    const int64_t n = side();
    check_shape(harness, kDTypes[i % 3], random.pick<Dims>({{70}, {2, 40}, {600, 2}}), m, n,
                side());
  }
  // Past the kernels' blocks along each axis.
  constexpr int64_t kLarge[][3] = {{270, 9, 20}, {10, 1100, 7}, {30, 27, 530},
                                   {2, 2100, 5}, {1, 37, 2000}, {261, 540, 3},
                                   {3, 2, 9000}, {700, 3, 3},   {19, 1090, 32}};
  for (int round = 0; round < harness.cases(6); ++round) {
    for (const auto& [m, n, k] : kLarge) check_shape(harness, kDTypes[round % 3], {}, m, n, k);
  }
  for (const DType dtype : kDTypes) {
    const auto square = [&] { return harness.uniform(dtype, {33, 33}, -1, 1, Layout::permuted); };
    const GuardedTensor shared = square();
    check_product(harness, shared, square(), std::nullopt, shared);
    check_product(harness, square(), square(), shared.view(), shared);
    reference::put(shared, {32, 32}, NAN);
    reference::put(shared, {3, 32}, kInfinity);
    check_product(harness, shared, square(), std::nullopt, harness.tensor(dtype, {33, 33}));
  }
}

}  // namespace tilewright::conformance
