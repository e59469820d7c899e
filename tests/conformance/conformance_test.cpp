#include "conformance/conformance.hpp"

#include <gtest/gtest.h>

#include "conformance/harness.hpp"

namespace tilewright::conformance {
namespace {

class Conformance : public testing::TestWithParam<std::string> {};

TEST_P(Conformance, EveryKernelMatchesTheReference) {
  const Report report =
      run(GetParam(), {.quick = std::getenv("TILEWRIGHT_QUICK_TESTS") != nullptr});
  EXPECT_FALSE(report.cases_by_kernel.empty());
  for (const std::string& failure : report.failures) ADD_FAILURE() << failure;
}

INSTANTIATE_TEST_SUITE_P(Cpu, Conformance, testing::ValuesIn(families()),
                         [](const auto& test) { return test.param; });

// What the harness says of a "kernel" that should write two ones, to elements with a gap between.
std::string verdict_on(const std::function<void(float*, int64_t stride, Context&)>& kernel) {
  Harness harness({});
  const GuardedTensor out = harness.tensor(DType::f32, {2}, Layout::stepped);
  const GuardedTensor ones = harness.uniform(DType::f32, {2}, 1, 1);
  harness.check("attention", "planted", {{out, ones, {0.1, 0}}}, [&](Context& context) {
    kernel(reinterpret_cast<float*>(data_of(out)), out.view().strides[0], context);
  });
  const Report report = harness.finish();
  return report.failures.empty() ? "" : report.failures.front();
}

TEST(Harness, CatchesPlantedFaults) {
  EXPECT_EQ(verdict_on([](float* out, int64_t stride, Context&) { out[0] = out[stride] = 1; }), "");
  EXPECT_TRUE(verdict_on([](float* out, int64_t, Context&) { out[0] = 1; }).ends_with("nan"));
  EXPECT_TRUE(verdict_on([](float* out, int64_t stride, Context&) {
                out[0] = out[1] = out[stride] = 1;
              }).ends_with("wrote outside the output"));
  EXPECT_TRUE(verdict_on([](float* out, int64_t stride, Context& context) {
                out[0] = out[stride] = &context.executor() == &default_executor() ? 1 : 1.01F;
              }).ends_with("number of threads"));
  EXPECT_TRUE(verdict_on([](float*, int64_t, Context&) {
                throw NotImplementedError("");
              }).ends_with("no kernel took it"));
}

}  // namespace
}  // namespace tilewright::conformance
