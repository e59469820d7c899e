#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

namespace tilewright {

/// The source of CPU threads. Derive from it to lend Tilewright a pool of your own.
class Executor {
 public:
  using Task = void (*)(void* data, int index);

  virtual ~Executor() = default;

  /// How many tasks can run at once.
  virtual int concurrency() const = 0;

  /// Calls task(data, i) for each i below count and returns when all are done. Tasks never throw
  /// or wait for one another, so any order on any threads is right.
  virtual void parallel_for(int count, Task task, void* data) = 0;
};

/// Tilewright's own thread pool.
Executor& default_executor();

/// The size of that pool. It starts at what the affinity mask and the cgroup's quota allow.
int num_threads();
void set_num_threads(int count);

/// What a call runs on: an executor, and a workspace that is kept from call to call.
/// A context serves one thread at a time.
class Context {
 public:
  explicit Context(Executor& executor = default_executor());
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  Executor& executor() const;

  /// The cudaStream_t that ops on CUDA tensors are given to. At first it is the default stream.
  void set_stream(void* stream);
  void* stream() const;

  /// Makes calls of that kernel's op take it, or throw NotImplementedError where it cannot serve.
  /// Names come from kernels(). An empty name restores the automatic choice.
  void force_kernel(std::string_view name);
  std::string_view forced_kernel() const;

  /// The kernel that the latest call took.
  std::string_view last_kernel() const;

  struct State;  ///< Internal.
  State& state() const { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

/// The calling thread's own context, on the default executor.
Context& default_context();

}  // namespace tilewright
