// The cases of the serving family: packed, paged and quantised attention, and append_kv.

#include <numeric>

#include "conformance/attention_case.hpp"
#include "reference/reference.hpp"

namespace tilewright::conformance {
namespace {

using Lengths = std::vector<int64_t>;

// Sequence `entry` of a padded tensor, as [heads, count, columns].
TensorView part_of(const TensorView& padded, int64_t entry, int64_t count) {
  return slice(select(padded, 0, entry), 1, 0, count);
}

// For any dtype, quantised ones too.
void copy_bytes(const TensorView& from, const TensorView& to) {
  reference::for_each_element(to.sizes, [&](const Dims& at) {
    std::copy_n(reference::locate(from, at), size_of(to.dtype), reference::locate(to, at));
  });
}

GuardedTensor indices(Harness& harness, const Dims& sizes, const Lengths& values) {
  auto next = values.begin();
  return harness.tensor(harness.random().pick({DType::i32, DType::i64}), sizes)
      .fill([&](const Dims&) { return *next++; });
}

Lengths offsets_of(const Lengths& lengths) {
  Lengths offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

GuardedTensor pack(Harness& harness, const TensorView& padded, const Lengths& lengths) {
  const Lengths offsets = offsets_of(lengths);
  GuardedTensor packed =
      harness.tensor(padded.dtype, {offsets.back(), padded.sizes[1], padded.sizes[3]});
  for (int64_t entry = 0; entry < std::ssize(lengths); ++entry) {
    copy_bytes(part_of(padded, entry, lengths[entry]),
               transpose(slice(packed, 0, offsets[entry], lengths[entry]), 0, 1));
  }
  return packed;
}

// Pages in a random order. Slots that are not in use stay NaN, and their table entries are invalid.
class Pager {
 public:
  Pager(Harness& harness, const Lengths& lengths)
      : harness_(harness),
        page_size_(harness.random().pick({1, 3, 16, 200})),
        width_(ceil_div(std::ranges::max(lengths), page_size_) + 1),
        pages_(lengths.size() * width_) {
    for (int64_t page = 0; page < std::ssize(pages_); ++page) {
      pages_[page] = page;
      std::swap(pages_[page], pages_[harness.random().between(0, page)]);
    }
    for (int64_t slot = 0; slot < std::ssize(pages_); ++slot) {
      if (slot % width_ * page_size_ >= lengths[slot / width_]) pages_[slot] = -1;
    }
  }

  GuardedTensor table() const {
    return indices(harness_, {std::ssize(pages_) / width_, width_}, pages_);
  }

  GuardedTensor store(const TensorView& padded, const Lengths& lengths) const {
    GuardedTensor cache = harness_.tensor(
        padded.dtype, {std::ssize(pages_), page_size_, padded.sizes[1], padded.sizes[3]});
    for (int64_t entry = 0; entry < std::ssize(lengths); ++entry) {
      for (int64_t key = 0; key < lengths[entry]; ++key) {
        const TensorView page = select(cache, 0, pages_[entry * width_ + key / page_size_]);
        copy_bytes(select(select(padded, 0, entry), 1, key), select(page, 0, key % page_size_));
      }
    }
    return cache;
  }

 private:
  Harness& harness_;
  int64_t page_size_, width_;
  Lengths pages_;
};

Lengths random_lengths(Random& random, int64_t count, int64_t most) {
  Lengths lengths(count);
  for (int64_t& length : lengths) length = random.between(0, random.chance(0.3) ? 1 : most);
  lengths[random.between(0, count - 1)] = most;
  return lengths;
}

// The same values in another dtype, which `values` is rounded to.
GuardedTensor stored_as(Harness& harness, DType dtype, const GuardedTensor& values) {
  Dims sizes = values.view().sizes;
  sizes[3] /= values_in(dtype);
  GuardedTensor stored = harness.tensor(dtype, sizes);
  if (is_quantized(dtype)) {
    reference::quantize(values, stored);
  } else {
    stored.fill([&](const Dims& at) { return reference::get(values, at); });
  }
  return stored;
}

// Replaces the padded values with what a quantised cache holds of them, and returns that cache.
GuardedTensor quantize(Harness& harness, GuardedTensor& values) {
  GuardedTensor blocks =
      stored_as(harness, harness.random().pick({DType::q8_0, DType::q4_0}), values);
  values = harness.tensor(DType::f32, values.view().sizes);
  reference::dequantize(blocks, values);
  return blocks;
}

// Each sequence alone, from the padded tensors.
void compute_expected(const AttentionCase& test, const Lengths& rows, const Lengths& keys,
                      const TensorView& out, const TensorView& lse) {
  const AttentionShape& shape = test.shape;
  for (int64_t entry = 0; entry < shape.batch[0]; ++entry) {
    AttentionOptions options = test.options;
    const Dims per_head{shape.batch[0], shape.heads};
    for (auto* view : {&options.biases[0], &options.biases[1], &options.mask}) {
      if (*view)
        *view = select(broadcast_to(**view, append(per_head, {shape.rows, shape.keys})), 0, entry);
    }
    for (auto* view : {&options.alibi_slopes, &options.sinks}) {
      if (*view) *view = select(broadcast_to(**view, per_head), 0, entry);
    }
    options.lse = select(part_of(lse, entry, rows[entry]), 2, 0);
    reference::attention(part_of(test.q, entry, rows[entry]), part_of(test.k, entry, keys[entry]),
                         part_of(test.v, entry, keys[entry]), part_of(out, entry, rows[entry]),
                         options);
  }
}

void check_attention_case(Harness& harness, DType dtype, Precision precision) {
  Random& random = harness.random();
  const bool has_blocks = random.chance(precision == Precision::fast ? 0.8 : 0.4);
  AttentionShape shape;
  shape.batch = {random.between(1, 4)};
  shape.kv_heads = random.between(1, 3);
  shape.heads = shape.kv_heads * random.pick({1, 2, 4, 7});
  shape.rows = random.between(1, random.pick({1, 5, 40}));
  shape.keys = random.between(1, random.pick({20, 200, 600}));
  shape.d = has_blocks ? random.pick({32, 64, precision == Precision::fast ? 192 : 96})
                       : random.between(1, 40);
  shape.dv = has_blocks ? random.pick({32, 64, 160}) : random.between(1, 40);
  AttentionCase test(harness, shape, dtype);
  test.add_random_options(/*with_lengths=*/false);
  test.options.precision = precision;
  GuardedTensor k = has_blocks ? quantize(harness, test.k) : test.k;
  GuardedTensor v = has_blocks && random.chance(0.8) ? quantize(harness, test.v) : test.v;

  const bool packs_rows = random.chance(0.6);
  const int64_t count = shape.batch[0];
  const Lengths rows =
      packs_rows ? random_lengths(random, count, shape.rows) : Lengths(count, shape.rows);
  const Lengths keys = random_lengths(random, count, shape.keys);
  GuardedTensor q = test.q;
  GuardedTensor expected = harness.tensor(DType::f64, test.out_sizes());
  GuardedTensor expected_lse = harness.tensor(DType::f64, {count, shape.heads, shape.rows, 1});
  compute_expected(test, rows, keys, expected, expected_lse);

  AttentionOptions options = test.options;
  if (packs_rows) {
    for (GuardedTensor* tensor : {&q, &expected, &expected_lse})
      *tensor = pack(harness, *tensor, rows);
    options.q_offsets = test.keep(indices(harness, {count + 1}, offsets_of(rows)));
  }
  const std::string_view storage = random.pick({"padded", "packed", "paged", "paged"});
  if (storage == "packed") {
    for (GuardedTensor* cache : {&k, &v}) *cache = pack(harness, *cache, keys);
    options.kv_offsets = test.keep(indices(harness, {count + 1}, offsets_of(keys)));
  } else {
    options.kv_lengths = test.keep(indices(harness, {count}, keys));
  }
  if (storage == "paged") {
    const Pager pager(harness, keys);
    for (GuardedTensor* cache : {&k, &v}) *cache = pager.store(*cache, keys);
    options.page_table = test.keep(pager.table());
  }

  const Dims& sizes = expected.view().sizes;
  const GuardedTensor out = harness.tensor(dtype, sizes);
  const GuardedTensor lse = harness.tensor(DType::f32, drop_last(sizes, 1));
  options.lse = lse;
  harness.check("attention",
                concat(test.describe(storage), packs_rows ? " packed q" : "",
                       describe(std::array{k.view(), v.view()})),
                expect_attention({out, expected}, {lse, select(expected_lse, sizes.size() - 1, 0)},
                                 precision),
                [&](Context& context) { attention(q, k, v, out, options, context); });
}

void check_append_case(Harness& harness, DType dtype) {
  Random& random = harness.random();
  const DType stored = random.pick({dtype, DType::f16, DType::q8_0, DType::q4_0});
  const int64_t count = random.between(1, 4);
  const int64_t most_rows = random.between(1, 20);
  const bool is_packed = random.chance(0.5);
  const Lengths rows =
      is_packed ? random_lengths(random, count, most_rows) : Lengths(count, most_rows);
  const Lengths before = random_lengths(random, count, 30);
  Lengths after(count);
  std::ranges::transform(before, rows, after.begin(), std::plus{});
  const Pager pager(harness, after);

  std::vector<GuardedTensor> sources, caches, wanted;
  std::vector<Expectation> expectations;
  for (int which = 0; which < 2; ++which) {
    const int64_t heads = random.between(1, 3);
    const int64_t d = is_quantized(stored) ? random.pick({32, 96}) : random.between(1, 40);
    const GuardedTensor all = harness.uniform(dtype, {count, heads, 30 + most_rows, d}, -2, 2);
    const GuardedTensor fresh =
        harness.tensor(dtype, {count, heads, most_rows, d}).fill([&](const Dims& at) {
          return reference::get(all, {at[0], at[1], before[at[0]] + at[2], at[3]});
        });
    const GuardedTensor converted = stored_as(harness, stored, all);
    sources.push_back(is_packed ? pack(harness, fresh, rows) : fresh);
    caches.push_back(pager.store(converted, before));
    wanted.push_back(pager.store(converted, after));
    expectations.push_back({caches.back(), bytes_of(wanted.back()), {}, bytes_of(caches.back())});
  }
  const GuardedTensor table = pager.table();
  const GuardedTensor lengths = indices(harness, {count}, after);
  const GuardedTensor offsets = indices(harness, {count + 1}, offsets_of(rows));
  if (is_quantized(stored) && harness.skips_rounding("append_kv")) return;
  harness.check("append_kv", describe(std::array{sources[0].view(), caches[0].view()}),
                expectations, [&](Context& context) {
                  append_kv(sources[0], sources[1], caches[0], caches[1], table, lengths,
                            is_packed ? std::optional(offsets.view()) : std::nullopt, context);
                });
}

}  // namespace

void check_serving(Harness& harness) {
  for (int i = 0; i < harness.cases(150); ++i) {
    check_attention_case(harness, kNarrowFloats[i % kNarrowFloats.size()], Precision::exact);
  }
  for (int i = 0; i < harness.cases(45); ++i) {
    check_append_case(harness, kNarrowFloats[i % kNarrowFloats.size()]);
  }
  for (int i = 0; i < harness.cases(harness.device() == Device{} ? 45 : 5); ++i) {
    check_attention_case(harness, kNarrowFloats[i % kNarrowFloats.size()], Precision::fast);
  }
}

}  // namespace tilewright::conformance
