#include "ggml/team.hpp"

#include <thread>

namespace tilewright::ggml {
namespace {

// Waits are short, unless there are more threads than cores. Then the awaited thread needs this
// one.
template <class Predicate>
void spin_until(Predicate is_ready) {
  constexpr int kSpinsBeforeYielding = 1024;
  for (int spins = 0; !is_ready();) {
    if (spins < kSpinsBeforeYielding) {
      ++spins;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace

void Team::parallel_for(int count, Task task, void* data) {
  task_ = task;
  data_ = data;
  unfinished_ = count;
  unclaimed_ = count;
  run_unclaimed();
  spin_until([this] { return unfinished_ == 0; });
}

void Team::help_with(int call) {
  while (calls_done_ <= call) {
    spin_until([&] { return unclaimed_ > 0 || calls_done_ > call; });
    run_unclaimed();
  }
}

// Once a task is claimed, task_ and data_ stay as they are until it has finished.
void Team::run_unclaimed() {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    task_(data_, left - 1);
    --unfinished_;
  }
}

}  // namespace tilewright::ggml
