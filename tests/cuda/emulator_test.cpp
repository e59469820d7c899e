#include <gtest/gtest.h>

#include "cuda/tile/ptx.cuh"

namespace tilewright::cuda {
namespace {

// Each thread reads what a thread of the other warp wrote. Returns how many saw it.
int exchange(bool has_barrier) {
  int right = 0;
  emulator::run_grid(1, 64, 64, [&] {
    shared_memory()[threadIdx.x] = std::byte{1};
    if (has_barrier) __syncthreads();
    right += shared_memory()[threadIdx.x ^ 32] == std::byte{1} ? 1 : 0;
  });
  return right;
}

TEST(Emulator, ShowsAMissingBarrier) {
  EXPECT_EQ(exchange(true), 64);
  EXPECT_EQ(exchange(false), 32);
}

TEST(Emulator, ShowsADivergentBarrier) {
  const auto kernel = [] {
    if (threadIdx.x != 5) __syncthreads();
  };
  EXPECT_EQ(emulator::run_grid(1, 64, 0, kernel), "not all threads reached a barrier");
}

TEST(Emulator, ShowsAMissingWait) {
  emulator::run_grid(1, 1, 16, [] {
    const uint4 source{1, 2, 3, 4};
    const auto& copied = *reinterpret_cast<uint4*>(shared_memory());
    copy_async(shared_memory(), &source, 8);
    EXPECT_NE(copied.y, 2U);
    wait_for_copies();
    EXPECT_EQ(copied.y, 2U);
    EXPECT_EQ(copied.z, 0U);
  });
}

}  // namespace
}  // namespace tilewright::cuda
