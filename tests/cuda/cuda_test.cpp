#include <gtest/gtest.h>

#include "core/view.hpp"
#include "cuda/tile/walk.cuh"
#include "gpu/layout.hpp"
#include "ops/runtime.hpp"
#include "support.hpp"
#include "tilewright/tilewright.hpp"

namespace tilewright {
namespace {

constexpr Device kCuda{Device::Kind::cuda, 0};

TEST(Cuda, OpsUseOnlyTheCallersStreamAndNeverWait) {
  const std::vector<std::int32_t> zeros(2048 * 8);
  const Tensor x = to(view(zeros.data(), DType::f32, {2048, 8}), kCuda);
  const Tensor index = to(view(zeros.data(), {2048}), kCuda);
  const Tensor out(DType::f32, {1, 8}, kCuda);
  int marker = 0;
  Context context;
  context.set_stream(&marker);
  emulator::log = {};

  attention(slice(x, 0, 0, 1), x, x, out, {}, context);
  index_add(x, 0, index, x, x, context);
  scatter_unordered(x, 0, unsqueeze(index, 1), 1, x, Reduce::mean, context);
  copy(slice(x, 0, 0, 9), slice(x, 0, 1, 9), context);
  nll_loss_backward(select(select(out, 0, 0), 0, 0), index, x, {}, context);

  EXPECT_EQ(emulator::log.streams, std::set{reinterpret_cast<cudaStream_t>(&marker)});
  EXPECT_EQ(emulator::log.waits, 0);
  EXPECT_EQ(emulator::log.scratch_in_use, 0);
}

// What the default stream reads of a zero, after another stream has added one to it.
float read_after(const std::function<void(void* stream)>& wait) {
  const float zero = 0;
  const Tensor x = to(view(&zero, {}), kCuda);
  int stream = 0;
  Context context;
  context.set_stream(&stream);
  add({x.view(), 1}, x, context);
  wait(&stream);
  return *static_cast<float*>(to(x, Device{}).view().storage);
}

TEST(Cuda, StreamsAreOrderedOnlyWhenAsked) {
  Runtime& runtime = runtime_for("test", kCuda);
  EXPECT_EQ(read_after([](void*) {}), 0);
  EXPECT_EQ(read_after([&](void* stream) { runtime.order_streams(0, nullptr, stream); }), 0);
  EXPECT_EQ(read_after([&](void* stream) {
              emulator::log = {};
              runtime.order_streams(0, stream, nullptr);
              EXPECT_EQ(emulator::log.waits, 0);
            }),
            1);
  // Freeing a tensor waits for every stream.
  EXPECT_EQ(read_after([](void*) { const Tensor freed(DType::f32, {}, kCuda); }), 1);
}

TEST(Cuda, ACapturedStreamWaitsForNoOther) {
  int marker = 0;
  emulator::log.captured = reinterpret_cast<cudaStream_t>(&marker);
  EXPECT_NO_THROW(runtime_for("test", kCuda).order_streams(0, nullptr, &marker));
  EXPECT_NO_THROW(runtime_for("test", kCuda).order_streams(0, &marker, nullptr));
  emulator::log = {};
}

TEST(Cuda, WorkOnOneCardLeavesTheOthersAndTheThreadAlone) {
  for (const int* before : {&emulator::cards[0], static_cast<int*>(nullptr)}) {
    emulator::context = before;
    emulator::cards_in_use.clear();
    {
      const float one = 1;
      const Tensor x = to(view(&one, {}), {Device::Kind::cuda, 2});
      add({x.view(), 1}, x);
      EXPECT_EQ(*static_cast<float*>(to(x, Device{}).view().storage), 2);
    }
    EXPECT_EQ(emulator::cards_in_use, std::set{2});
    EXPECT_EQ(emulator::context, before);
  }
}

TEST(Cuda, AnOldCardIsNotListedAndKeepsItsNumber) {
  EXPECT_EQ(devices(), (std::vector<Device>{{}, kCuda, {Device::Kind::cuda, 2}}));
  EXPECT_TRUE(throws<NotImplementedError>("compute capability 7.5, and 8.0 is needed", [] {
    Tensor(DType::f32, {1}, {Device::Kind::cuda, 1});
  }));
}

TEST(Cuda, OnlyOldCardsAreExplained) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process lists the cards again.
  const auto explain = [] {
    emulator::cards.fill(75);
    std::cerr << why_absent(Device::Kind::cuda);
    std::_Exit(static_cast<int>(devices().size()));
  };
  EXPECT_EXIT(explain(), testing::ExitedWithCode(1), "compute capability 7.5");
}

TEST(Cuda, MultiplyShiftDividesExactly) {
  for (const int64_t size : {1, 2, 3, 7, 641, 65536, 65537, (1 << 30) + 1, INT32_MAX}) {
    const int64_t last_multiple = round_down(INT32_MAX, size);
    for (const int64_t number :
         {int64_t{0}, size - 1, size, last_multiple - 1, last_multiple, int64_t{INT32_MAX}}) {
      EXPECT_EQ(cuda::divide(number, gpu::divisor_of(size)), number / size);
    }
  }
}

TEST(Cuda, ItemsPast32BitsAreFound) {
  const TensorView huge =
      view(static_cast<void*>(nullptr), DType::u8, {70000, 3, 70001}, {1 << 20, 1 << 18, 1});
  const std::array views{&huge};
  const gpu::Loops loops(huge.sizes, views);
  const gpu::Walk walk = loops.walk();
  cuda::visit_coordinates(walk, [&]<class At>() {
    EXPECT_EQ(At(walk, walk.count - 1).of(loops.operand(0)), extent_of(huge).end - 1);
  });
}

}  // namespace
}  // namespace tilewright
