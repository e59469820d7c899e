// Runs Tilewright's tasks on ggml's own threads.
//
// All of ggml's threads enter a custom op. The first makes the call, and the others take its tasks
// until it returns. So there is no second pool, with or without OpenMP, and ggml's thread count,
// affinity and priority hold.
#pragma once

#include <atomic>

#include "tilewright/context.hpp"

namespace tilewright::ggml {

class Team final : public Executor {
 public:
  int concurrency() const override { return size_; }
  void parallel_for(int count, Task task, void* data) override;

  // Before a graph runs. Its calls are numbered from zero.
  void reset() { calls_done_ = 0; }

  // For the first thread.
  void begin_call(int threads) { size_ = threads; }
  void end_call() { ++calls_done_; }

  // For the others.
  void help_with(int call);

 private:
  void run_unclaimed();

  int size_ = 1;
  Task task_ = nullptr;
  void* data_ = nullptr;
  std::atomic<int> calls_done_{0};
  std::atomic<int> unclaimed_{0};
  std::atomic<int> unfinished_{0};
};

}  // namespace tilewright::ggml
