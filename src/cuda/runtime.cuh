#pragma once

#include <cuda_runtime.h>

#include "gpu/jobs.hpp"
#include "ops/runtime.hpp"

namespace tilewright::cuda {

// Throws std::bad_alloc or Error unless the call succeeded.
void check(cudaError_t status);

// Whether the stream's work goes into a graph.
bool is_captured(cudaStream_t stream);

// Makes a device current for a scope. It restores the thread's context and not its device: a thread
// that has none reports device 0, and cudaSetDevice would create a context there.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  void* previous_;
};

struct Card {
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most for one block.
  cudaMemPool_t pool = nullptr;
  gpu::Fault* fault = nullptr;  // In pinned memory, at one address for host and device.
};

// Set up on first use. The device must be current.
const Card& card(int device);

Runtime& runtime();

}  // namespace tilewright::cuda
