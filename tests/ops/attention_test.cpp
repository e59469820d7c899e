#include <cfenv>
#include <cmath>
#include <vector>

#include "core/view.hpp"
#include "core/workspace.hpp"
#include "support.hpp"
#include "tilewright/tilewright.hpp"

namespace tilewright {
namespace {

class Attention : public testing::Test {
 protected:
  Attention() {
    for (std::size_t i = 0; i < input.size(); ++i) input[i] = std::sin(static_cast<float>(i));
  }

  template <class ErrorType>
  void expect_refusal(const std::string& text, const AttentionOptions& options = {}) {
    EXPECT_TRUE(throws<ErrorType>(text, [&] { attention(q, k, k, out, options); }));
    EXPECT_EQ(output, std::vector<float>(96, 7));
  }

  std::vector<float> input = std::vector<float>(96);
  std::vector<float> output = std::vector<float>(96, 7);
  TensorView q = view(input.data(), {4, 3, 8});
  TensorView k = view(input.data(), {2, 5, 8});
  TensorView out = view(output.data(), {4, 3, 8});
};

TEST_F(Attention, RefusesBadOptionsBeforeWriting) {
  const int length = 6;
  expect_refusal<ValueError>("attention: scale", {.scale = NAN});
  expect_refusal<ValueError>("softcap must be a positive", {.softcap = 0});
  expect_refusal<ValueError>("window must not be negative", {.window = {-1, 0}});
  expect_refusal<ValueError>("bias must broadcast to [4, 3, 5], got [4, 3, 8]", {.biases = {q}});
  expect_refusal<TypeError>("mask must be bool, got float32", {.mask = q});
  expect_refusal<ValueError>("kv_lengths must be 0 to 5, got 6", {.kv_lengths = view(&length, {})});
  expect_refusal<ValueError>("lse must not overlap", {.lse = view(output.data(), {4, 3})});
}

TEST_F(Attention, RefusesMalformedViews) {
  const TensorView good = k;
  k.strides[1] = INT64_MIN;
  expect_refusal<ValueError>("k must span at most");
  k = good;
  k.storage = nullptr;
  expect_refusal<ValueError>("no storage");
  k.storage = reinterpret_cast<char*>(input.data()) + 1;
  expect_refusal<ValueError>("multiple of its element size");
  k = good;
  k.device = parse_device("cuda");
  expect_refusal<ValueError>("k must be on cpu, got cuda:0");
  k = good;
  out.strides[0] = 0;
  expect_refusal<ValueError>("out must not overlap itself");
  out = view(std::as_const(output).data(), {4, 3, 8});
  expect_refusal<ValueError>("out must be writable");
}

TEST_F(Attention, IgnoresAndKeepsTheCallersRoundingMode) {
  attention(q, k, k, out);
  const std::vector<float> nearest = output;
  std::fesetround(FE_UPWARD);
  attention(q, k, k, out, {.scale = static_cast<float>(0.35355339059327373)});
  const int mode = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(mode, FE_UPWARD);
  EXPECT_EQ(output, nearest);
}

TEST_F(Attention, TakesAForcedKernelAndReusesItsWorkspace) {
  Context context;
  const std::string name = "attention.prefill." + cpu_targets().back();
  context.force_kernel(name);
  attention(q, k, k, out, {}, context);
  const std::byte* workspace = context.state().buffers.at(0).data();
  attention(q, k, k, out, {}, context);
  EXPECT_EQ(context.last_kernel(), name);
  EXPECT_EQ(context.state().buffers.at(0).data(), workspace);
  EXPECT_TRUE(throws<ValueError>("got 'fastest'", [&] { context.force_kernel("fastest"); }));
}

// Records the most tasks that any parallel step was cut into.
class SixteenThreads final : public Executor {
 public:
  int concurrency() const override { return 16; }
  void parallel_for(int count, Task task, void* data) override {
    most_tasks = std::max(most_tasks, count);
    for (int i = 0; i < count; ++i) task(data, i);
  }
  int most_tasks = 0;
};

TEST(AttentionThreads, OneHeadFillsAllThreadsAtAnyRowCount) {
  const std::vector<float> zeros(64);
  for (const int64_t rows : {1, 2, 5, 16, 100, 400}) {
    SixteenThreads executor;
    Context context(executor);
    std::vector<float> output(rows * 64);
    const TensorView row = view(zeros.data(), {64});
    const TensorView keys = broadcast_to(row, {1, 8192, 64});
    attention(broadcast_to(row, {1, rows, 64}), keys, keys, view(output.data(), {1, rows, 64}), {},
              context);
    EXPECT_EQ(executor.most_tasks, 16) << rows << " rows";
  }
}

}  // namespace
}  // namespace tilewright
