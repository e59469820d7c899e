#include "trial.hpp"

#include <cstdio>

#include "core/text.hpp"

namespace tilewright::fuzz {
namespace {

using reference::for_each_element;
using reference::Number;

constexpr Number kMostElements = 3000;
constexpr Number kBeyondAnyLimit = 0x1p57;

bool is_empty(const TensorView& view) { return std::ranges::count(view.sizes, 0) > 0; }

int64_t wrapping_product(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
}

bool is_close(Number actual, Number expected, double tolerance) {
  if (!std::isfinite(expected))
    return std::isnan(expected) ? std::isnan(actual) : actual == expected;
  return std::abs(actual - expected) <= tolerance * (1 + std::abs(expected));
}

}  // namespace

int64_t Trial::number(int64_t usual) {
  if (!twists()) return usual;
  const std::uint64_t power = std::uint64_t{1}
                              << std::array{0, 16, 28, 31, 32, 55, 56, 62, 63}[below(9)];
  const auto near = static_cast<std::uint64_t>(usual);
  return static_cast<int64_t>(std::array<std::uint64_t, 8>{0, near + 1, near - 1, -near, power,
                                                           power - 1, power + 1, -power}[below(8)]);
}

int64_t Trial::size() {
  return number(std::array{1, 2, 3, 1, 2, 4, 5, 0, 7, 8, 9, 16, 17, 32, 33, 70}[below(16)]);
}

DType Trial::block_format() {
  const int first = static_cast<int>(DType::boolean) + 1;
  int count = 1;
  while (is_known(static_cast<DType>(first + count))) ++count;
  return static_cast<DType>(first + below(count));
}

Dims Trial::shape(int least_rank, int most_rank) {
  Dims sizes;
  for (int rank = least_rank + below(most_rank - least_rank + 1); rank > 0; --rank) {
    sizes.push_back(rank > 2 ? number(1 + below(2)) : size());
  }
  return sizes;
}

Dims Trial::broadcastable(Dims sizes) {
  const int choices = next_byte();
  for (int axis = 0; axis < sizes.size(); ++axis) {
    if ((choices >> axis & 1) != 0) sizes[axis] = 1;
  }
  return {sizes.begin() + (flip() ? below(sizes.size() + 1) : 0), sizes.end()};
}

void Trial::choose_strides(TensorView& view) {
  const int rank = view.rank();
  const int style = next_byte();
  view.strides = view.sizes;
  int64_t stride = (style & 8) != 0 ? 2 : 1;
  for (int step = 0; step < rank; ++step) {
    const int axis =
        ((style & 16) != 0 ? step + style % 8 : 2 * rank - 1 - step + style % 8) % rank;
    view.strides[axis] =
        number((style & 32) != 0 && flip() ? wrapping_product(stride, -1) : stride);
    stride = wrapping_product(stride, std::max<int64_t>(view.sizes[axis], 1));
  }
}

// Exactly the bytes that the view spans, so that AddressSanitizer sees any step outside.
bool Trial::give_memory(TensorView& view, int64_t most) {
  Number count = 1;
  Number span = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.sizes[axis] < 0) return false;
    count *= view.sizes[axis];
    span += std::abs(Number(view.sizes[axis] - 1) * view.strides[axis]);
  }
  if (count == 0) return true;
  if (std::max(count, span) > kBeyondAnyLimit || !is_known(view.dtype)) return false;
  if (std::max(count, span) > kMostElements) throw TooLarge();

  const Range extent = extent_of(view);
  const auto bytes = static_cast<std::size_t>(extent.size() * size_of(view.dtype));
  view.offset = -extent.begin;
  if (const std::size_t other = twists() ? next_byte() % 8 : blocks_.size();
      other < blocks_.size() && block_dtypes_[other] == view.dtype &&
      blocks_[other].size() >= bytes) {
    view.storage = blocks_[other].data() + (flip() ? blocks_[other].size() - bytes : 0);
    has_shared_memory_ = true;
    return true;
  }
  view.storage = blocks_.emplace_back(bytes).data();
  block_dtypes_.push_back(view.dtype);
  std::uint64_t state = next_byte();
  const auto next = [&state] {
    return (state = state * 6364136223846793005U + 1442695040888963407U) >> 33;
  };
  if (is_quantized(view.dtype)) {
    for (std::byte& byte : blocks_.back()) byte = static_cast<std::byte>(next() & 0xbb);  // No NaN.
    return true;
  }
  for (int64_t i = 0; i < extent.size(); ++i) {
    reference::put(tilewright::view(view.storage, view.dtype, {extent.size()}), {i},
                   next() % (static_cast<std::uint64_t>(std::max<int64_t>(most, 0)) + 1));
  }
  return true;
}

TensorView Trial::tensor(DType dtype, Dims sizes, int64_t most) {
  static std::int64_t never_read = 0;
  if (twists()) {
    const int what = below(4);
    if (what == 0) dtype = static_cast<DType>(below(20));
    if (what == 1) sizes = Dims(sizes.begin() + below(sizes.size() + 1), sizes.end());
    if (what == 2 && sizes.size() < kMaxRank) sizes.push_back(size());
    for (int64_t& each : sizes) each = what == 3 ? number(each) : each;
  }
  TensorView view{&never_read, 0, dtype, Device{}, sizes, {}};
  choose_strides(view);
  if (!give_memory(view, most)) {
    must_be_refused_ = true;
  } else if (is_empty(view)) {
    view.storage = flip() ? nullptr : view.storage;
    view.offset = number(0);
  }
  return tensors_.emplace_back(view);
}

bool Trial::is_usable(const TensorView& view) const {
  return !must_be_refused_ && !is_empty(view) && !is_quantized(view.dtype);
}

TensorView Trial::indices(const Dims& sizes, int64_t bound) {
  const TensorView view =
      tensor(flip() ? DType::i32 : DType::i64, sizes, std::max<int64_t>(bound, 1) - 1);
  if (is_usable(view))
    reference::put(view, {}, number(std::min(reference::get<Number>(view, {}), kBeyondAnyLimit)));
  return view;
}

TensorView Trial::offsets(int64_t sequences, int64_t total) {
  const TensorView view = indices({std::min(sequences, INT64_MAX - 1) + 1}, 1);
  if (!is_usable(view) || view.rank() != 1) return view;
  Number start = 0;
  for (int64_t i = 1; i < view.sizes[0]; ++i) {
    start = i == sequences ? total : std::min<Number>(start + below(9), total);
    reference::put(view, {i}, number(static_cast<int64_t>(start)));
  }
  return view;
}

TensorView Trial::scratch(const Dims& sizes, DType dtype) {
  if (element_count(sizes) > 50 * kMostElements) throw TooLarge();
  return view(scratch_.emplace_back(element_count(sizes) * size_of(dtype) + 1).data(), dtype,
              sizes);
}

TensorView Trial::dense_copy(const TensorView& view) {
  const TensorView dense = scratch(view.sizes, view.dtype);
  for_each_element(view.sizes, [&](const Dims& at) {
    std::memcpy(reference::locate(dense, at), reference::locate(view, at), size_of(view.dtype));
  });
  return dense;
}

void Trial::report(std::string_view fault) const {
  std::string text = concat(default_context().last_kernel(), ": ", fault, "\n");
  for (const TensorView& view : tensors_) {
    text += concat("  ", view.dtype, view.sizes, " with the strides ", view.strides, "\n");
  }
  std::fputs(text.c_str(), stderr);
  std::abort();
}

void Trial::verify(const Views& outputs, double tolerance, const std::function<void()>& call,
                   const std::function<void(const Views&)>& expect) {
  const auto before = blocks_;
  try {
    call();
  } catch (const Error& error) {
    if (blocks_ != before) report(concat("wrote before it threw: ", error.what()));
    return;
  }
  if (must_be_refused_) report("took a tensor that cannot exist");

  const auto after = blocks_;
  Views actual, expected;
  for (const TensorView& output : outputs) actual.push_back(dense_copy(output));
  for (std::size_t i = 0; i < before.size(); ++i) std::ranges::copy(before[i], blocks_[i].begin());
  for (const TensorView& output : outputs) expected.push_back(dense_copy(output));
  const bool has_reference = std::ranges::none_of(tensors_, is_quantized, &TensorView::dtype);
  if (has_reference && !std::ranges::all_of(outputs, is_empty)) expect(expected);

  for (std::size_t i = 0; i < outputs.size(); ++i) {
    for_each_element(outputs[i].sizes, [&](const Dims& at) {
      std::memcpy(reference::locate(outputs[i], at), reference::locate(actual[i], at),
                  size_of(actual[i].dtype));
      if (!has_reference) return;
      const auto got = reference::get<Number>(actual[i], at);
      const auto wanted = reference::get<Number>(expected[i], at);
      if (is_close(got, wanted, is_floating(actual[i].dtype) ? tolerance : 0)) return;
      report(concat("expected ", static_cast<double>(wanted), " at ", at, " of output ", i,
                    ", got ", static_cast<double>(got)));
    });
  }
  if (blocks_ != after) report("wrote outside the outputs");
}

}  // namespace tilewright::fuzz
