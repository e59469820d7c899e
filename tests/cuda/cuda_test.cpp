#include <gtest/gtest.h>

#include "core/view.hpp"
#include "cuda/tile/walk.cuh"
#include "gpu/layout.hpp"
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
  copy(slice(x, 0, 0, 9), slice(x, 0, 1, 9), context);
  nll_loss_backward(select(select(out, 0, 0), 0, 0), index, x, {}, context);

  EXPECT_EQ(emulator::log.streams, std::set{reinterpret_cast<cudaStream_t>(&marker)});
  EXPECT_EQ(emulator::log.waits, 0);
  EXPECT_EQ(emulator::log.scratch_in_use, 0);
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
