// The cases of the elementwise family.

#include <numeric>

#include "conformance/harness.hpp"
#include "ops/elementwise/graph.hpp"
#include "reference/reference.hpp"

namespace tilewright::conformance {
namespace {

using Values = std::span<const Number>;

bool needs_floats(Op op) {
  return (op >= Op::exp && op <= Op::gelu_tanh && op != Op::relu) || op == Op::div;
}

// What Vulkan's division (2.5 units) and square root (4.5) may add to a function that is built on
// them, in float32's units. It promises no more in float64, where log and pow divide too.
int slack_of(Op op, DType dtype) {
  if (op == Op::pow) return 16;
  const bool is_spared = op == Op::div || op == Op::exp || (op == Op::log && dtype != DType::f64);
  return needs_floats(op) && !is_spared ? 5 : 0;
}

// The bounds in docs/elementwise.md, in units in the last place.
Tolerance tolerance_of(Op op, DType dtype, const Arithmetic& arithmetic) {
  if (!is_floating(dtype)) return {};
  const bool is_wide = dtype == DType::f64;
  const bool is_gelu = op == Op::gelu || op == Op::gelu_tanh;
  int ulps = needs_floats(op) || op == Op::pow ? 2 : 0;
  if (op == Op::tanh || op == Op::sigmoid || op == Op::silu || is_gelu) ulps = 4;
  // The reference rounds twice on its way to float64.
  double relative = is_wide ? std::max(ulps, 1) * 0x1p-52 : ulps * 0x1p-23;
  if (!arithmetic.has_exact_division) relative += slack_of(op, dtype) * 0x1p-23;
  const double floor = is_gelu          ? (is_wide ? 1e-16 : 5e-8)
                       : op == Op::silu ? 1e-36
                       : is_wide        ? 0x1p-1074
                                        : 0x1p-149;
  if (size_of(dtype) > 2) return {floor, relative};
  return {std::max(floor, dtype == DType::f16 ? 0x1p-24 : 0x1p-133),
          ulps > 0 ? 2 * rounding_error(dtype) : 0};
}

// Vulkan devices may take subnormals as zero in arithmetic, so there the cases have none as inputs.
// Returns the size below which results may be zero.
double avoid_subnormals(Harness& harness, const std::vector<GuardedTensor>& inputs) {
  const DType dtype = inputs.back().view().dtype;
  if (harness.device().kind != Device::Kind::vulkan || !is_floating(dtype)) return 0;
  const double smallest = dtype == DType::f64 ? 0x1p-1022 : 0x1p-126;
  for (const GuardedTensor& input : inputs) {
    input.fill([&](const Dims& at) {
      const auto value = reference::get<Number>(input, at);
      return std::abs(value) < smallest ? 0 * value : value;
    });
  }
  return smallest;
}

void check_op(Harness& harness, Op op, const std::vector<GuardedTensor>& inputs,
              const Dims& sizes) {
  const DType dtype = inputs.back().view().dtype;
  const DType result = is_comparison(op) ? DType::boolean : dtype;
  if (is_floating(result) && harness.skips_rounding("elementwise")) return;
  Tolerance tolerance = tolerance_of(op, result, harness.arithmetic());
  tolerance.absolute = std::max(tolerance.absolute, avoid_subnormals(harness, inputs));
  const std::vector<TensorView> views(inputs.begin(), inputs.end());
  const GuardedTensor expected = harness.tensor(result, sizes, Layout::contiguous);
  reference::map(
      [&](Values x) { return reference::compute(op, !is_floating(dtype), x[0], x[1], x[2]); },
      views, expected);
  const bool in_place =
      views[0].sizes == sizes && views[0].dtype == result && harness.random().chance(0.2);
  const GuardedTensor out = in_place ? inputs[0] : harness.tensor(result, sizes);
  const std::vector<Operand> operands(views.begin(), views.end());
  harness.check("elementwise", concat(name_of(op), describe(views)), {{out, expected, tolerance}},
                [&](Context& context) { apply(op, operands, out, context); });
}

void check_every_op(Harness& harness) {
  Random& random = harness.random();
  for (int code = 0; code <= static_cast<int>(Op::where); ++code) {
    const auto op = static_cast<Op>(code);
    for (const DType dtype : kAllDTypes) {
      const bool is_signed_op =
          op == Op::neg || op == Op::abs || op == Op::sub || op == Op::relu || op == Op::pow;
      if ((needs_floats(op) && !is_floating(dtype)) || (dtype == DType::boolean && is_signed_op))
        continue;
      const bool is_vulkan = harness.device().kind == Device::Kind::vulkan;
      if (is_vulkan && dtype == DType::f64 && (op == Op::pow || op == Op::gelu))
        continue;  // Refused.
      for (int round = 0; round < harness.cases(5); ++round) {
        // The first round is long enough to test the error bounds.
        const Dims sizes =
            round == 0 && is_floating(dtype) ? Dims{harness.cases(20000)} : harness.shape(3000);
        std::vector<GuardedTensor> inputs;
        for (int i = 0; i < arity_of(op); ++i) {
          const Dims own = i == 0 || round == 0 ? sizes : harness.broadcastable(sizes);
          const bool is_exponent = op == Op::pow && i == 1 && !is_floating(dtype);
          inputs.push_back(
              is_exponent
                  ? harness.uniform(dtype, own, -3, 70)
                  : harness.varied(op == Op::where && i == 0 ? DType::boolean : dtype, own));
        }
        if (op != Op::pow && op != Op::where && random.chance(0.5)) std::ranges::reverse(inputs);
        check_op(harness, op, inputs, sizes);
      }
    }
  }
}

// Small whole numbers make every order of evaluation exact.
GuardedTensor whole_numbers(Harness& harness, DType dtype, const Dims& sizes,
                            std::optional<Layout> layout = {}) {
  return harness.tensor(dtype, sizes, layout).fill([&](const Dims&) {
    return harness.random().between(-9, 9);
  });
}

void check_sums(Harness& harness) {
  Random& random = harness.random();
  for (int round = 0; round < harness.cases(90); ++round) {
    const DType dtype = random.pick({DType::f32, DType::f16, DType::bf16});
    const Dims sizes{random.between(1, 4), random.between(1, 40),
                     random.pick<int64_t>({3, 7, 64, 131, 300})};
    const Layout layout = random.pick({Layout::contiguous, Layout::padded});
    std::vector<GuardedTensor> inputs{whole_numbers(harness, dtype, sizes, layout)};
    for (int64_t more = random.between(1, 7); more > 0; --more) {
      inputs.push_back(whole_numbers(harness, dtype, harness.broadcastable(sizes), layout));
    }
    const std::vector<TensorView> views(inputs.begin(), inputs.end());
    const GuardedTensor expected = harness.tensor(dtype, sizes);
    reference::map([](Values x) { return std::accumulate(x.begin(), x.end(), Number{0}); }, views,
                   expected);
    const GuardedTensor out = random.chance(0.3) ? inputs[0] : harness.tensor(dtype, sizes, layout);
    const std::vector<Operand> operands(views.begin(), views.end());
    harness.check("elementwise", "sum of" + describe(views), {{out, expected}},
                  [&](Context& context) { apply(Op::add, operands, out, context); });
  }
}

void check_fused(Harness& harness) {
  const Expr x = Expr::input(0);
  const Expr y = Expr::input(1);
  const Expr shared = x * y - 2;
  const Fused fused({where(shared > y, shared, x.to(DType::i8) * 100), shared + shared, x});
  const std::array<reference::Formula, 3> formulas{
      [](Values v) {
        const Number product = v[0] * v[1] - 2;
        return product > v[1] ? product : static_cast<std::int8_t>(static_cast<int>(v[0]) * 100);
      },
      [](Values v) { return 2 * (v[0] * v[1] - 2); }, [](Values v) { return v[0]; }};
  Random& random = harness.random();
  for (int round = 0; round < harness.cases(40); ++round) {
    const Dims sizes = append(drop_last(harness.shape(20000), 1), {random.between(1, 9)});
    const DType dtype = random.pick({DType::f64, DType::f32, DType::f16, DType::i64, DType::i16});
    const GuardedTensor first = whole_numbers(harness, dtype, sizes);
    const GuardedTensor second = whole_numbers(harness, DType::i32, harness.broadcastable(sizes));
    std::vector<Expectation> expectations;
    std::vector<GuardedTensor> expected;
    std::vector<TensorView> outs;
    for (const auto& formula : formulas) {
      reference::map(formula, std::array<TensorView, 2>{first, second},
                     expected.emplace_back(harness.tensor(dtype, sizes)));
      const GuardedTensor out =
          outs.empty() && round % 2 == 0 ? first : harness.tensor(dtype, sizes);
      expectations.push_back({out, expected.back()});
      outs.push_back(out);
    }
    harness.check("elementwise",
                  "three outputs of" + describe(std::array<TensorView, 2>{first, second}),
                  expectations,
                  [&](Context& context) { fused({first.view(), second.view()}, outs, context); });
  }
}

}  // namespace

void check_elementwise(Harness& harness) {
  check_every_op(harness);
  check_sums(harness);
  check_fused(harness);
}

}  // namespace tilewright::conformance
