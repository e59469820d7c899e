// What every GPU back end must do. TW_DEVICE_NAME says which this is.

#include <gtest/gtest.h>

#include <numeric>

#include "conformance/conformance.hpp"
#include "core/view.hpp"
#include "tilewright/tilewright.hpp"

namespace tilewright {
namespace {

Device gpu() { return parse_device(TW_DEVICE_NAME); }

template <class T>
Tensor upload(const std::vector<T>& values, const Dims& sizes) {
  return to(view(values.data(), sizes), gpu());
}

template <class T>
Tensor upload(std::initializer_list<T> values) {
  return upload(std::vector(values), {std::ssize(values)});
}

std::vector<float> download(const TensorView& tensor) {
  const Tensor host = to(tensor, Device{});
  const auto* first = static_cast<const float*>(host.view().storage);
  return {first, first + element_count(tensor.sizes)};
}

Tensor filled(float value, const Dims& sizes) {
  return upload(std::vector(element_count(sizes), value), sizes);
}

class GpuConformance : public testing::TestWithParam<std::string> {};

TEST_P(GpuConformance, EveryKernelMatchesTheReference) {
  const bool is_quick = std::getenv("TILEWRIGHT_QUICK_TESTS") != nullptr;
  const auto report = conformance::run(GetParam(), {.device = gpu(), .quick = is_quick});
  EXPECT_FALSE(report.cases_by_kernel.empty());
  for (const std::string& failure : report.failures) ADD_FAILURE() << failure;
  // A skip must not hide a fault.
  const bool hides_features = std::getenv("TILEWRIGHT_VULKAN_MASK") != nullptr;
  for (const auto& skip : report.skipped) EXPECT_TRUE(hides_features) << skip.first;
}

INSTANTIATE_TEST_SUITE_P(Gpu, GpuConformance,
                         testing::Values("attention", "serving", "elementwise", "copy", "indexing"),
                         [](const auto& test) { return test.param; });

TEST(Gpu, ABadIndexTouchesNothingAndIsReportedOnce) {
  const Tensor x = upload({1.0F, 2.0F, 3.0F});
  const Tensor index = upload<int64_t>({1, int64_t{1} << 40});
  const Tensor out = filled(0, {2});
  gather(x, 0, index, out);
  EXPECT_THROW(synchronize(gpu()), IndexError);
  EXPECT_EQ(download(out), (std::vector{2.0F, 0.0F}));
  scatter(x, 0, index, 5, x, Reduce::sum);
  EXPECT_THROW(download(x), IndexError);
  EXPECT_EQ(download(x), (std::vector{1.0F, 7.0F, 3.0F}));
}

TEST(Gpu, AnIntegerThatDoesNotFitNeverWraps) {
  const Tensor x = upload<std::uint8_t>({1, 200});
  const Tensor out = filled(0, {2});
  for (const Tensor& high : {upload<int64_t>({256}, {}), upload<std::int16_t>({256}, {})}) {
    clamp(x.view(), -1, high.view(), out);
    EXPECT_EQ(download(out), (std::vector{1.0F, 200.0F}));
    lt(x.view(), high.view(), out);
    EXPECT_EQ(download(out), (std::vector{1.0F, 1.0F}));
    maximum(x.view(), high.view(), out);
    EXPECT_THROW(synchronize(gpu()), ValueError);
  }
  minimum(x.view(), upload<int>({-1}, {}).view(), out);
  EXPECT_THROW(synchronize(gpu()), ValueError);
}

TEST(Gpu, BadPagesLengthsAndOffsetsAreReported) {
  const Tensor pages = filled(1, {2, 4, 1, 8});
  const Tensor q = filled(1, {1, 1, 1, 8});
  const Tensor table = upload<int>({0, 9}, {1, 2});
  attention_paged(q, pages, pages, table, upload({5}), filled(0, {1, 1, 1, 8}));
  EXPECT_THROW(synchronize(gpu()), IndexError);
  attention_paged(q, pages, pages, table, upload({9}), filled(0, {1, 1, 1, 8}));
  EXPECT_THROW(synchronize(gpu()), ValueError);
  append_kv(q, q, pages, filled(0, {2, 4, 1, 8}), table, upload({0}));
  EXPECT_THROW(synchronize(gpu()), ValueError);

  const Tensor packed = filled(1, {4, 1, 8});
  const Tensor none = upload({0});
  EXPECT_THROW(attention_varlen(packed, packed, packed, none, none, packed), ValueError);
  for (const auto& offsets : {upload({0, 3, 2, 4}), upload({0, 1, 2, 3}), upload({1, 2, 3, 4}),
                              upload({0, 1, 2, 99}), upload({0, 0, 0, 0})}) {
    attention_varlen(packed, packed, packed, offsets, upload({0, 1, 2, 4}), filled(0, {4, 1, 8}));
    EXPECT_THROW(synchronize(gpu()), ValueError);
  }
}

TEST(Gpu, SumsManyDuplicates) {
  const Tensor total = filled(0, {1});
  scatter(total, 0, upload(std::vector(100000, 0), {100000}), 1, total, Reduce::sum);
  EXPECT_EQ(download(total)[0], 100000);
}

// The first element of zeros, once `values` have all gone to it.
float reduced(const std::vector<float>& values, DType dtype, Reduce reduce, decltype(&scatter) op) {
  const Dims sizes{std::ssize(values)};
  const Tensor source(dtype, sizes, gpu());
  const Tensor total(dtype, {2}, gpu());
  const Tensor result = filled(0, {2});
  copy(upload(values, sizes), source);
  copy(result, total);
  op(total, 0, upload(std::vector(values.size(), 0), sizes), source.view(), total, reduce,
     default_context());
  copy(total, result);
  return download(result)[0];
}

TEST(Duplicates, AreRoundedAndDividedOnce) {
  // In half precision the first values would swallow the ones.
  std::vector<float> values(20001, 1);
  values.front() = 0x1p23F;
  values.back() = -0x1p23F - 19840;
  std::vector<float> steps(19999, 2);
  std::fill_n(steps.begin(), 10000, -10);
  for (const auto op : {scatter, scatter_unordered}) {
    EXPECT_EQ(reduced(values, DType::f32, Reduce::sum, op), 159);
    EXPECT_EQ(reduced(values, DType::bf16, Reduce::sum, op), 19968);
    EXPECT_EQ(reduced(steps, DType::f32, Reduce::mean, op), -80002.0F / 20000);
    EXPECT_EQ(reduced(steps, DType::i64, Reduce::mean, op), -5);
    EXPECT_EQ(reduced(steps, DType::f16, Reduce::amin, op), -10);
  }
}

TEST(Duplicates, AreSummedInOrderByDefault) {
  std::vector<float> values(20000);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = 1 / static_cast<float>(i % 977 + 1);
  EXPECT_EQ(reduced(values, DType::f32, Reduce::sum, scatter),
            std::accumulate(values.begin(), values.end(), 0.0F));
}

TEST(Gpu, AtomicsServeOnlyOnRequestAndCheckIndices) {
  const Tensor total = filled(1, {2});
  const Tensor values = upload({-3.0F, 4.0F, 5.0F});
  Context context;
  scatter(total, 0, upload({0, 0, 0}), values.view(), total, Reduce::amin, context);
  EXPECT_TRUE(context.last_kernel().starts_with("scatter.ordered."));
  const Tensor ones = filled(1, {2});
  index_add_unordered(ones, 0, upload({1, 1, 1}), values, ones, context);
  EXPECT_TRUE(context.last_kernel().starts_with("scatter.atomic."));
  EXPECT_EQ(download(ones), (std::vector{1.0F, 7.0F}));
  const Tensor index = upload({1, 1, 2});
  scatter_unordered(total, 0, index, values.view(), total, Reduce::amax, context);
  EXPECT_TRUE(context.last_kernel().starts_with("scatter.atomic."));
  EXPECT_THROW(synchronize(gpu()), IndexError);
  EXPECT_EQ(download(total), (std::vector{-3.0F, 4.0F}));
}

TEST(Gpu, TakesIndicesThatAreOnlyElementAligned) {
  std::vector<float> table(32);
  std::iota(table.begin(), table.end(), 0.0F);
  const Tensor out = filled(0, {2, 4});
  index_select(upload(table, {8, 4}), 0, slice(upload({0, 3, 1}), 0, 1, 2), out);
  EXPECT_EQ(download(out), (std::vector<float>{12, 13, 14, 15, 4, 5, 6, 7}));
}

TEST(Gpu, MovesWholeRowsThatAreNotAllAligned) {
  std::vector<float> values(15);
  std::iota(values.begin(), values.end(), 0.0F);
  const Tensor wide = upload(values, {3, 5});
  const TensorView table = slice(wide, 1, 0, 4);
  const Tensor row = filled(0, {1, 4});
  index_select(table, 0, upload({1}), row);
  index_copy(table, 0, upload({2}), row, table);
  EXPECT_EQ(download(select(wide, 0, 2)), (std::vector<float>{5, 6, 7, 8, 14}));
}

TEST(Gpu, HitsNoGridLimit) {
  std::vector<float> values(600000 * 4);
  std::iota(values.begin(), values.end(), 0.0F);
  const std::vector<float> swapped = download(transpose(upload(values, {600000, 2, 2}), 1, 2));
  for (std::size_t i = 0; i < values.size(); i += 4) std::swap(values[i + 1], values[i + 2]);
  EXPECT_TRUE(swapped == values);
}

TEST(Gpu, RunsALongProgramWithManyLiveValues) {
  std::vector<Expr> terms;
  for (int i = 1; i <= 60; ++i) terms.push_back(Expr::input(0) * i);
  Expr sum = 0;
  Expr largest = 0;
  for (const Expr& term : terms) sum = sum + term;
  for (const Expr& term : terms) largest = maximum(largest, term);
  const Tensor out = filled(0, {2});
  Fused({sum - largest})({upload({1.0F, 2.0F}).view()}, {out});
  EXPECT_EQ(download(out), (std::vector{1770.0F, 3540.0F}));
}

TEST(Gpu, RefusesWhatItCannotDo) {
  const Tensor x = filled(1, {2, 2});
  float host[4] = {};
  EXPECT_THROW(matmul(x, x, filled(0, {2, 2})), NotImplementedError);
  EXPECT_THROW(copy(x, view(host, {2, 2})), ValueError);
  EXPECT_THROW(Tensor(DType::f32, {int64_t{1} << 45}, gpu()), std::bad_alloc);
  EXPECT_THROW(Tensor(DType::f32, {1}, {gpu().kind, 99}), NotImplementedError);
}

}  // namespace
}  // namespace tilewright
