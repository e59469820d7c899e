// The cases of the backward family.

#include "conformance/attention_case.hpp"
#include "reference/reference.hpp"

namespace tilewright::conformance {
namespace {

double largest_magnitude(const TensorView& view) {
  double largest = 0;
  reference::for_each_element(view.sizes, [&](const Dims& at) {
    largest = std::fmax(largest, std::abs(reference::get(view, at)));
  });
  return largest;
}

// Each gradient is wanted with the given probability.
void check_gradients(Harness& harness, AttentionCase& test, std::string_view name,
                     double probability) {
  Random& random = harness.random();
  const DType dtype = test.q.view().dtype;
  const Dims rows = drop_last(test.out_sizes(), 1);
  const GuardedTensor out = harness.tensor(dtype, test.out_sizes());
  const GuardedTensor grad_out = harness.uniform(dtype, test.out_sizes(), -1, 1);
  std::optional<TensorView> grad_lse;
  if (random.chance(0.3)) grad_lse = test.keep(harness.uniform(DType::f32, rows, -1, 1));
  AttentionOptions& options = test.options;
  options.lse = test.keep(harness.tensor(DType::f32, rows));
  reference::attention(test.q, test.k, test.v, out, options);

  AttentionGradients exact;
  AttentionGradients wanted;
  std::vector<Expectation> expectations;
  const auto want = [&](const std::optional<TensorView>& argument, auto& exact_view, auto& view) {
    if (!argument || !random.chance(probability)) return;
    exact_view = test.keep(harness.uniform(DType::f64, argument->sizes, 0, 0));
    expectations.push_back({harness.tensor(argument->dtype, argument->sizes), *exact_view});
    view = expectations.back().output.view();
  };
  want(test.q.view(), exact.q, wanted.q);
  want(test.k.view(), exact.k, wanted.k);
  want(test.v.view(), exact.v, wanted.v);
  for (int i = 0; i < 2; ++i) want(options.biases[i], exact.biases[i], wanted.biases[i]);
  want(options.sinks, exact.sinks, wanted.sinks);
  reference::attention_backward(grad_out, test.q, test.k, test.v, out, exact, options, grad_lse);
  for (Expectation& expectation : expectations) {
    // A sum of many terms may cancel, and keeps their rounding errors.
    const double terms =
        static_cast<double>(element_count(rows)) /
        static_cast<double>(std::max<int64_t>(element_count(expectation.expected.sizes), 1));
    expectation.tolerance = {
        2e-5 * (largest_magnitude(expectation.expected) + std::sqrt(1 + terms)),
        rounding_error(expectation.output.view().dtype)};
  }
  harness.check("attention_backward", test.describe(name), expectations, [&](Context& context) {
    attention_backward(grad_out, test.q, test.k, test.v, out, wanted, options, grad_lse, context);
  });
}

void check_special_rows(Harness& harness, DType dtype) {
  const AttentionShape shape{{1}, 2, 1, 30, 150, 16, 16};
  for (const Number hiding : {kLowestFloat, -kInfinity}) {
    AttentionCase biased(harness, shape, dtype);
    biased.options.biases[0] =
        biased.keep(harness.tensor(DType::f32, {30, 150}).fill([&](const Dims& at) {
          return at[0] == 0 || at[1] < 135 ? hiding : 0;
        }));
    check_gradients(harness, biased, "a bias acts as a mask", 1);
  }
  AttentionCase masked(harness, shape, dtype);
  for (const GuardedTensor& tensor : {masked.q, masked.k, masked.v}) {
    tensor.fill([&](const Dims& at) { return at[2] == 3 ? NAN : reference::get(tensor, at); });
  }
  masked.options.mask =
      masked.keep(harness.tensor(DType::boolean, {30, 150}).fill([](const Dims& at) {
        return at[0] != 3 && at[1] != 3;
      }));
  masked.options.softcap = 5;
  check_gradients(harness, masked, "a mask hides a row and a key that are NaN", 1);
}

}  // namespace

void check_backward(Harness& harness) {
  for (int i = 0; i < harness.cases(150); ++i) {
    AttentionCase test = AttentionCase::random(harness, kNarrowFloats[i % kNarrowFloats.size()]);
    check_gradients(harness, test, "random options", 0.85);
  }
  // These cross the blocks, and take several rounds.
  const std::array<AttentionShape, 5> shapes{{{{}, 1, 1, 300, 1600, 2, 2},
                                              {{2}, 3, 1, 110, 270, 8, 24},
                                              {{}, 2, 1, 75, 1030, 3, 2},
                                              {{}, 1, 1, 19, 140, 576, 300},
                                              {{2}, 2, 2, 5, 0, 8, 8}}};
  for (int round = 0; round < harness.cases(6); ++round) {
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      AttentionCase test(harness, shapes[i], kNarrowFloats[(round + i) % kNarrowFloats.size()]);
      if (round > 0) test.add_random_options();
      check_gradients(harness, test, "large shape", 1);
    }
  }
  for (const DType dtype : kNarrowFloats) check_special_rows(harness, dtype);
}

}  // namespace tilewright::conformance
