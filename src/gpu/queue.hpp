// Between the plans, which all GPU back ends share, and one back end's kernels.
#pragma once

#include "gpu/jobs.hpp"
#include "ops/backend.hpp"

namespace tilewright::gpu {

enum class AttentionKernel : std::uint8_t {
  prefill,
  decode,
  finish,  // Merges the splits.
  append,  // Converts the rows of q into the last keys of k.
};

// The most of an ordered scatter that one launch may take.
struct ScatterLimits {
  int64_t list = INT64_MAX;  // Updates along the indexed axis, which may all go to one thread.
  int64_t updates = INT64_MAX;
};

// One op's access to a device. Work runs in the order in which it is given.
class Queue {
 public:
  Queue(Device on, Context& in) : device(on), context(in) { ++depth_; }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  virtual ~Queue() { --depth_; }

  // Uninitialised memory that serves all work given before the queue is destroyed.
  virtual void* scratch(int64_t bytes) = 0;
  // The same, filled from the host.
  virtual void* constants(const void* data, int64_t bytes) = 0;
  virtual Address fault() = 0;
  // How many blocks keep the device busy.
  virtual int64_t blocks_to_fill() = 0;
  // The most neighbours that a thread of an elementwise job takes: 4, 8 or 16.
  virtual int most_lanes() = 0;
  // The queries in a block, for a job that lacks only its tiles and splits.
  virtual int tile_of(AttentionKernel kernel, const AttentionJob& job) = 0;
  // These keep a block short, where the driver stops work that takes long.
  virtual int64_t most_keys_in_block(const AttentionJob& /*job*/) { return INT32_MAX; }
  virtual ScatterLimits scatter_limits() { return {}; }

  virtual void launch(const ElementwiseJob& job) = 0;
  virtual void launch(const ContiguousJob& job) = 0;
  virtual void launch(const TransposeJob& job) = 0;
  virtual void launch(const BlocksJob& job) = 0;
  virtual void launch(const GatherJob& job) = 0;
  virtual void launch(const ScatterJob& job) = 0;
  virtual void launch(const TotalsJob& job) = 0;
  virtual void launch(const LossJob& job) = 0;
  virtual void launch(AttentionKernel kernel, const AttentionJob& job) = 0;

  const Device device;
  Context& context;

 protected:
  // An op may call others. An earlier fault is raised only at its start, before anything is
  // written.
  static bool is_outermost() { return depth_ == 1; }

 private:
  inline static thread_local int depth_ = 0;
};

// Throws the error that a kernel reported, if any, and clears it.
void raise_fault(volatile Fault& fault);

}  // namespace tilewright::gpu
