// The cases of the copy family.

#include "conformance/harness.hpp"
#include "reference/reference.hpp"

namespace tilewright::conformance {
namespace {

void check_one(Harness& harness, const TensorView& source, const GuardedTensor& out,
               std::optional<TensorView> part = {}) {
  const TensorView target = part.value_or(out.view());
  const GuardedTensor expected = harness.tensor(target.dtype, target.sizes, Layout::contiguous);
  const bool goes_through_int32 = is_floating(source.dtype) && !is_floating(target.dtype) &&
                                  target.dtype != DType::i64 && target.dtype != DType::boolean;
  reference::map(
      [&](auto x) { return goes_through_int32 && !(std::abs(x[0]) < 0x1p31L) ? -0x1p31L : x[0]; },
      {&source, 1}, expected);
  harness.check("copy", "copy" + describe(std::array{source, target}), {{out, expected, {}, part}},
                [&](Context& context) { copy(source, target, context); });
}

void check_dtype_pairs(Harness& harness) {
  for (const DType from : kAllDTypes) {
    for (const DType to : kAllDTypes) {
      for (int round = 0; round < harness.cases(from == to ? 30 : 4); ++round) {
        const Dims sizes = harness.shape(from == to ? 20000 : 3000);
        const GuardedTensor source =
            harness.varied(from, round % 4 == 3 ? harness.broadcastable(sizes) : sizes);
        check_one(harness, source, harness.tensor(to, sizes));
      }
    }
  }
}

void check_transposes(Harness& harness) {
  Random& random = harness.random();
  for (int round = 0; round < harness.cases(100); ++round) {
    const DType dtype = random.pick({DType::u8, DType::f16, DType::f32, DType::i64});
    const int64_t narrow = random.pick<int64_t>({2, 3, 4, 5, 9, 16, 33, 140});
    const int64_t wide = random.between(16, 300);
    const Dims sizes = random.chance(0.5) ? Dims{2, narrow, wide} : Dims{2, wide, narrow};
    const GuardedTensor source = harness.uniform(dtype, sizes, 0, 255, Layout::contiguous);
    check_one(harness, transpose(source, 1, 2),
              harness.tensor(dtype, {2, sizes[2], sizes[1]}, Layout::contiguous));
  }
}

// Every 16-bit value, and the numbers at and beside each midpoint between two of them.
template <class Half>
void check_half(Harness& harness, DType dtype) {
  const auto value_of = [](int64_t bits) {
    return static_cast<float>(std::bit_cast<Half>(static_cast<std::uint16_t>(bits)));
  };
  const GuardedTensor all = harness.tensor(dtype, {65536}, Layout::contiguous);
  all.fill([&](const Dims& at) { return value_of(at[0]); });
  check_one(harness, all, harness.tensor(DType::f32, {65536}, Layout::contiguous));

  for (const DType wide : {DType::f32, DType::f64}) {
    const GuardedTensor near = harness.tensor(wide, {65536, 3}, Layout::contiguous);
    near.fill([&](const Dims& at) {
      const double low = value_of(at[0]);
      // Past the largest value, the next would be as far away as the one before.
      const double high =
          std::isinf(value_of(at[0] + 1)) ? 2 * low - value_of(at[0] - 1) : value_of(at[0] + 1);
      const double middle = (low + high) / 2;
      const double towards = std::array{low, middle, high}[at[1]];
      return wide == DType::f64
                 ? std::nextafter(middle, towards)
                 : std::nextafter(static_cast<float>(middle), static_cast<float>(towards));
    });
    check_one(harness, near, harness.tensor(dtype, {65536, 3}, Layout::contiguous));
  }
}

void check_overlap(Harness& harness) {
  for (const int64_t side : {3, 70}) {
    const GuardedTensor square = harness.uniform(DType::i32, {side, side}, 0, 1e6);
    check_one(harness, slice(square, 1, 0, side - 1), square, slice(square, 1, 1, side - 1));
    check_one(harness, transpose(square, 0, 1), square);
  }
}

}  // namespace

void check_blocks(Harness& harness);

void check_copy(Harness& harness) {
  check_dtype_pairs(harness);
  check_transposes(harness);
  check_half<Float16>(harness, DType::f16);
  check_half<BFloat16>(harness, DType::bf16);
  check_overlap(harness);
  check_blocks(harness);
}

}  // namespace tilewright::conformance
