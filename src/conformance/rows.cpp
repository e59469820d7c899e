// The cases of the row kernels.

#include "conformance/harness.hpp"
#include "reference/reference.hpp"

namespace tilewright::conformance {
namespace {

DType any_narrow_float(Random& random) { return kNarrowFloats[random.between(0, 2)]; }

// The float32 arithmetic's own error, and then one rounding, which may be to a subnormal.
Tolerance then_rounded(Tolerance arithmetic, DType dtype) {
  return {arithmetic.absolute + (dtype == DType::f16 ? 0x1p-25 : 0x1p-126),
          arithmetic.relative + rounding_error(dtype)};
}

// In place, or not.
GuardedTensor result_for(Harness& harness, const GuardedTensor& x) {
  return harness.random().chance(0.25) ? x : harness.tensor(x.view().dtype, x.view().sizes);
}

// Each row has a mean and a spread of its own, so the hard ones lie among ordinary ones.
GuardedTensor rows_of_every_size(Harness& harness, DType dtype, const Dims& sizes) {
  Random& random = harness.random();
  const double largest = dtype == DType::f16 ? 3e4 : 1.6e38;
  double mean = 0;
  double spread = 0;
  double odd_one = 0;
  return harness.tensor(dtype, sizes).fill([&](const Dims& at) {
    const int64_t column = at[at.size() - 1];
    if (column == 0) {
      const auto size = random.pick<double>({1, 1, 1000, largest, std::sqrt(largest), 1 / largest});
      mean = size * random.pick({0.0, 0.0, 0.4, -1.0});
      spread = size * random.pick({1.0, 1.0, 0.01, 1e-7, 0.0});
      odd_one = random.chance(0.1) ? random.pick<double>({NAN, kInfinity, largest}) : mean;
    }
    return column == 2 ? odd_one : mean + spread * random.uniform(-1, 1);
  });
}

void check_norm(Harness& harness, bool is_centred, DType dtype, const Dims& sizes) {
  Random& random = harness.random();
  const GuardedTensor x = rows_of_every_size(harness, dtype, sizes);
  const GuardedTensor out = result_for(harness, x);
  const auto vector = [&] {
    return harness.uniform(any_narrow_float(random), {row_length(x)}, -1, 1);
  };
  const GuardedTensor weights = vector();
  const GuardedTensor biases = vector();
  const auto weight = random.chance(0.7) ? std::optional(weights.view()) : std::nullopt;
  const auto bias = is_centred && random.chance(0.7) ? std::optional(biases.view()) : std::nullopt;
  const double eps = random.pick({1e-6, 1e-5, 0.5, 0.0});
  const GuardedTensor expected = harness.tensor(DType::f64, sizes, Layout::contiguous);
  reference::norm(x, is_centred, weight, bias, eps, expected);
  harness.check(is_centred ? "layer_norm" : "rms_norm",
                concat("eps ", eps, describe(std::array{x.view(), out.view()})),
                {{out, expected, then_rounded({is_centred ? 4e-6 : 1e-12, 4e-6}, dtype)}},
                [&](Context& context) {
                  is_centred ? layer_norm(x, weight, bias, eps, out, context)
                             : rms_norm(x, weight, eps, out, context);
                });
}

void check_softmax(Harness& harness, bool is_logarithm, DType dtype, const Dims& rows_last) {
  Random& random = harness.random();
  const int last = rows_last.size() - 1;
  const auto dim = static_cast<int>(random.chance(0.5) ? last : random.between(0, last));
  Dims sizes = rows_last;
  std::swap(sizes[dim], sizes[last]);
  const auto mean = random.pick<double>({0, 0, 1000, -30000});
  const auto spread = random.pick<double>({1, 10, 60});
  const double masked = random.pick({0.0, 0.0, 0.5, 0.98});
  const double odd = random.pick({0.0, 0.2}) / static_cast<double>(sizes[dim]);
  const GuardedTensor x = harness.tensor(dtype, sizes).fill([&](const Dims&) -> double {
    if (random.chance(odd)) return random.pick<double>({NAN, kInfinity});
    return random.chance(masked) ? -kInfinity : mean + spread * random.uniform(-1, 1);
  });
  const GuardedTensor out = result_for(harness, x);
  const GuardedTensor expected = harness.tensor(DType::f64, sizes, Layout::contiguous);
  reference::softmax(x, dim, is_logarithm, expected);
  const Tolerance tolerance =
      is_logarithm ? Tolerance{4e-6, 2e-7} : Tolerance{0, 4e-6 + 1.5e-7 * 2 * spread};
  harness.check(is_logarithm ? "log_softmax" : "softmax",
                concat("dim ", dim, describe(std::array{x.view(), out.view()})),
                {{out, expected, then_rounded(tolerance, dtype)}}, [&](Context& context) {
                  (is_logarithm ? log_softmax : softmax)(x, dim, out, context);
                });
}

void check_rope(Harness& harness, DType dtype, const Dims& sizes) {
  Random& random = harness.random();
  const GuardedTensor x = harness.uniform(dtype, sizes, -1, 1);
  const GuardedTensor out = result_for(harness, x);
  const int64_t most = row_length(x) / 2;
  const int64_t pairs = random.chance(0.5) ? most : random.between(0, most);
  const DType usual = random.pick({dtype, DType::f32});
  const auto angles = [&] {
    return harness.uniform(random.chance(0.8) ? usual : any_narrow_float(random),
                           append(harness.broadcastable(drop_last(sizes, 1)), {pairs}), -1, 1,
                           random.chance(0.6) ? Layout::padded : random_layout(random));
  };
  const GuardedTensor cos = angles();
  const GuardedTensor sin = angles();
  const bool interleaved = random.chance(0.5);
  const GuardedTensor expected = harness.tensor(DType::f64, sizes, Layout::contiguous);
  reference::rope(x, cos, sin, pairs, interleaved, expected);
  harness.check("rope",
                (interleaved ? "neighbours" : "halves") +
                    describe(std::array{x.view(), cos.view(), sin.view(), out.view()}),
                {{out, expected, then_rounded({0x1p-23, 0}, dtype)}},
                [&](Context& context) { rope(x, cos, sin, interleaved, out, context); });
}

}  // namespace

void check_rows(Harness& harness) {
  Random& random = harness.random();
  const auto check_op = [&](int op, const Dims& sizes) {
    const DType dtype = any_narrow_float(random);
    if (op < 2) return check_norm(harness, op == 1, dtype, sizes);
    op < 4 ? check_softmax(harness, op == 3, dtype, sizes) : check_rope(harness, dtype, sizes);
  };
  for (int i = 0; i < harness.cases(500); ++i) {
    const int64_t length = random.between(1, random.pick({4, 40, 150, 150}));
    const Dims batch = harness.shape(3000 / length);
    check_op(i % 5, append(batch.size() == kMaxRank ? drop_last(batch, 1) : batch, {length}));
  }
  // Enough for several threads: short rows, rows of several chunks, and one row for all to share.
  const std::array<Dims, 4> large{{{9000, 5}, {9, 4133}, {2, 70, 300}, {40'001}}};
  for (int i = 0; i < harness.cases(20); ++i) check_op(i % 5, large[i % 4]);
  // Too long to keep its exponentials.
  if (harness.cases(2) > 1) check_op(2, {270'000});
}

}  // namespace tilewright::conformance
