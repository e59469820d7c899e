#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "cuda/runtime.cuh"
#include "gpu/queue.hpp"

namespace tilewright::cuda {

struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
};

// Enough blocks for `threads` in all, within a limit that for_each_item makes up for.
inline Grid grid_for(int64_t threads, int block = 256) {
  return {std::clamp<int64_t>(ceil_div(threads, block), 1, int64_t{1} << 24), block};
}

// Gives work to the context's stream. Nothing here waits, so all of it can be captured in a graph.
class Queue final : public gpu::Queue {
 public:
  Queue(Device on, Context& in);
  ~Queue() override;

  void* scratch(int64_t bytes) override;
  void* constants(const void* data, int64_t bytes) override;
  gpu::Address fault() override { return reinterpret_cast<gpu::Address>(card_.fault); }
  int64_t blocks_to_fill() override { return 2 * int64_t{card_.multiprocessors}; }
  int most_lanes() override { return 16; }
  int tile_of(gpu::AttentionKernel kernel, const gpu::AttentionJob& job) override;

  void launch(const gpu::ElementwiseJob& job) override;
  void launch(const gpu::ContiguousJob& job) override;
  void launch(const gpu::TransposeJob& job) override;
  void launch(const gpu::BlocksJob& job) override;
  void launch(const gpu::GatherJob& job) override;
  void launch(const gpu::ScatterJob& job) override;
  void launch(const gpu::TotalsJob& job) override;
  void launch(const gpu::LossJob& job) override;
  void launch(gpu::AttentionKernel kernel, const gpu::AttentionJob& job) override;

  template <class Job>
  void start(void (*kernel)(Job), Grid grid, const Job& job) const {
    static_assert(sizeof(Job) <= 4096);
    if (grid.shared_bytes > kSharedBytesByDefault) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 card_.shared_bytes));
    }
    cudaLaunchConfig_t config{};
    config.gridDim = {static_cast<unsigned>(grid.blocks), 1, 1};
    config.blockDim = {static_cast<unsigned>(grid.threads), 1, 1};
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, job));
  }

 private:
  static constexpr int64_t kSharedBytesByDefault = 48 << 10;

  CurrentDevice current_;
  const Card& card_;
  cudaStream_t stream_;
  std::vector<void*> scratch_;
};

}  // namespace tilewright::cuda
