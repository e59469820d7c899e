// The cases of the attention family.

#include "conformance/attention_case.hpp"
#include "reference/reference.hpp"

namespace tilewright::conformance {
namespace {

auto constant(Number value) {
  return [value](const Dims&) { return value; };
}

void check_random_options(Harness& harness) {
  for (int i = 0; i < harness.cases(400); ++i) {
    AttentionCase::random(harness, kNarrowFloats[i % kNarrowFloats.size()]).check("random options");
  }
}

// Shapes that cross the kernels' block sizes, split the keys, or fill several waves.
void check_large_shapes(Harness& harness) {
  const std::array<AttentionShape, 10> shapes{{{{}, 1, 1, 401, 530, 16, 16},
                                               {{2}, 3, 1, 140, 260, 8, 24},
                                               {{2}, 2, 1, 1, 3001, 32, 32},
                                               {{}, 2, 2, 9, 2100, 16, 8},
                                               {{}, 1, 1, 50, 1700, 8, 8},
                                               {{}, 35, 35, 1, 530, 16, 16},
                                               {{300}, 2, 1, 2, 9, 4, 4},
                                               {{}, 2, 1, 19, 140, 576, 512},
                                               {{}, 4, 1, 1, 33, 255, 576},
                                               {{2}, 2, 2, 5, 0, 8, 8}}};
  for (int round = 0; round < harness.cases(9); ++round) {
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      AttentionCase test(harness, shapes[i], kNarrowFloats[(round + i) % kNarrowFloats.size()]);
      if (round > 0) test.add_random_options();
      test.check("large shape");
    }
  }
}

void check_special_rows(Harness& harness, DType dtype, int64_t rows, Precision precision) {
  const AttentionShape shape{{1}, 2, 2, rows, 150, 64, 64};
  const auto make = [&] {
    AttentionCase test(harness, shape, dtype, Layout::contiguous);
    test.options.precision = precision;
    return test;
  };
  const auto per_score = [&](DType type, auto value_at) {
    return harness.tensor(type, {rows, shape.keys}).fill(value_at);
  };
  const auto poison_key = [](const GuardedTensor& cache, int64_t key, Number value) {
    cache.fill([&](const Dims& at) {
      return at[2] == key && at[3] % 5 == 0 ? value : reference::get(cache, at);
    });
  };

  AttentionCase blind = make();
  blind.options.mask =
      blind.keep(per_score(DType::boolean, [&](const Dims& at) { return at[0] + 1 < rows; }));
  blind.check("the last row sees no key");

  AttentionCase not_a_number = make();
  not_a_number.q.fill(constant(NAN));
  not_a_number.check("Q is NaN");

  AttentionCase negative = make();
  negative.q.fill(constant(32));
  negative.k.fill(constant(-32));
  negative.v.fill(constant(1));
  negative.options.scale = 1;
  negative.check("all scores are -65536");

  for (const Number hiding : {kLowestFloat, -kInfinity}) {
    AttentionCase biased = make();
    biased.options.biases[0] = biased.keep(per_score(
        DType::f32, [&](const Dims& at) { return at[0] == 0 || at[1] < 135 ? hiding : 0; }));
    biased.check("a bias acts as a mask");
  }

  for (const Number poison : {NAN, kInfinity}) {
    AttentionCase masked = make();
    poison_key(masked.k, 3, NAN);
    poison_key(masked.v, 131, poison);
    masked.options.mask = masked.keep(per_score(DType::boolean, [](const Dims& at) {
      return at[1] != 3 && (at[1] != 131 || at[0] % 2 == 1);
    }));
    masked.check("a mask hides a bad value from some rows");

    for (const DType bias_dtype : {dtype, DType::f32}) {
      AttentionCase banded = make();
      poison_key(banded.k, 3, NAN);
      poison_key(banded.k, 140, NAN);
      poison_key(banded.v, 127, poison);
      banded.options.biases[0] = banded.keep(per_score(bias_dtype, [](const Dims& at) {
        return at[1] == 3 || at[1] > 30 + at[0] ? -kInfinity : 0;
      }));
      banded.options.biases[1] = banded.keep(
          per_score(DType::f32, [&](const Dims& at) { return at[1] == 3 ? poison : 0; }));
      banded.check("a bias hides bad values, alone and in whole blocks");
    }

    AttentionCase causal = make();
    poison_key(causal.v, shape.keys - 1, poison);
    causal.options.causal = Causal::bottom_right;
    causal.check("only the last row sees a bad value");
  }
}

void check_fast_precision(Harness& harness) {
  // No GPU has another kernel for it.
  const bool is_cpu = harness.device() == Device{};
  for (int i = 0; i < harness.cases(is_cpu ? 90 : 5); ++i) {
    AttentionCase test = AttentionCase::random(harness, kNarrowFloats[i % kNarrowFloats.size()]);
    test.options.precision = Precision::fast;
    test.check("random options");
  }
  if (!is_cpu) return;
  for (const DType dtype : {DType::f32, DType::f16}) {
    check_special_rows(harness, dtype, 53, Precision::fast);
  }
}

void check_storage(Harness& harness, DType dtype) {
  AttentionCase cache(harness, {{4}, 8, 8, 1, 128, 64, 64}, dtype);
  cache.set_lengths(harness.tensor(DType::i32, {4}).fill([](const Dims& at) {
    return std::array{32, 64, 96, 48}[at[0]];
  }));
  cache.check("unused slots are NaN");

  for (const auto input : {&AttentionCase::q, &AttentionCase::k, &AttentionCase::v}) {
    AttentionCase in_place(harness, {{2}, 2, 2, 60, 60, 24, 24}, dtype);
    in_place.check("out is an input", in_place.*input);
  }
}

void check_merges(Harness& harness) {
  Random& random = harness.random();
  for (int i = 0; i < harness.cases(60); ++i) {
    const DType dtype = kNarrowFloats[i % kNarrowFloats.size()];
    const Dims rows = random.pick<Dims>({{}, {7}, {2, 3, 5}, {3, 150}});
    const Dims sizes = append(rows, {random.pick({1, 7, 64, 81})});
    std::vector<GuardedTensor> outs;
    std::vector<GuardedTensor> lses;
    for (int64_t parts = random.between(1, 4); parts > 0; --parts) {
      outs.push_back(harness.uniform(dtype, sizes, -1, 1));
      lses.push_back(harness.tensor(DType::f32, rows).fill([&](const Dims&) {
        return random.chance(0.7) ? random.uniform(-8, 8)
                                  : random.pick({-kInfinity, -kInfinity, kLowestFloat, NAN});
      }));
    }
    const std::vector<TensorView> out_views(outs.begin(), outs.end());
    const std::vector<TensorView> lse_views(lses.begin(), lses.end());
    const GuardedTensor expected = harness.tensor(DType::f64, sizes);
    const GuardedTensor expected_lse = harness.tensor(DType::f64, rows);
    reference::merge_attention(out_views, lse_views, expected, expected_lse);
    const bool in_place = random.chance(0.3);
    const GuardedTensor out = in_place ? outs[0] : harness.tensor(dtype, sizes);
    const GuardedTensor lse = in_place ? lses[0] : harness.tensor(DType::f32, rows);
    harness.check(
        "merge_attention", concat(outs.size(), " parts of ", dtype, sizes),
        {{out, expected, {1e-6, rounding_error(dtype)}}, {lse, expected_lse, kLseTolerance}},
        [&](Context& context) { merge_attention(out_views, lse_views, out, lse, context); });
  }
}

}  // namespace

void check_attention(Harness& harness) {
  for (const DType dtype : kNarrowFloats) {
    for (const int64_t rows : {1, 6, 53})
      check_special_rows(harness, dtype, rows, Precision::exact);
    check_storage(harness, dtype);
  }
  check_large_shapes(harness);
  check_random_options(harness);
  check_merges(harness);
  check_fast_precision(harness);
}

}  // namespace tilewright::conformance
