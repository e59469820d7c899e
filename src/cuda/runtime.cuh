#pragma once

#include <cuda_runtime.h>

#include "gpu/jobs.hpp"
#include "ops/runtime.hpp"

namespace tilewright::cuda {

// Throws std::bad_alloc or Error unless the call succeeded.
void check(cudaError_t status);

// Makes a device current for a scope.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  int own_;
  int previous_ = 0;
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
