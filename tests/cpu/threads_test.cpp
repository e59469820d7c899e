#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <numeric>
#include <thread>

#include "cpu/threads/parallel.hpp"
#include "cpu/threads/thread_count.hpp"
#include "support.hpp"
#include "tilewright/error.hpp"

namespace tilewright::cpu {
namespace {

int64_t sum_below(int64_t count) {
  std::atomic<int64_t> sum = 0;
  run_tasks(default_context(), num_threads(), count, [&](int64_t task, int) { sum += task; });
  return sum;
}

// Plain memory, so that ThreadSanitizer sees whether the pool orders the tasks with their caller.
bool squares_are_right(int64_t count) {
  std::vector<int64_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  run_tasks(default_context(), num_threads(), count,
            [&](int64_t task, int) { values[task] *= values[task]; });
  return std::reduce(values.begin(), values.end()) == (count - 1) * count * (2 * count - 1) / 6;
}

TEST(ThreadPool, ServesConcurrentAndNestedCallsWhileItsSizeChanges) {
  std::atomic<int> wrong = 0;
  std::vector<std::thread> callers;
  callers.reserve(3);
  for (int caller = 0; caller < 3; ++caller) {
    callers.emplace_back([&] {
      for (int round = 0; round < 200; ++round) {
        set_num_threads(1 + round % 4);
        run_tasks(default_context(), 4, 4, [&](int64_t, int) { wrong += sum_below(100) != 4950; });
        wrong += !squares_are_right(50);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(wrong, 0);
  EXPECT_TRUE(throws<ValueError>("must be 1 to", [] { set_num_threads(0); }));
}

TEST(ThreadPool, WorksInAChildThatWasForkedDuringACall) {
  set_num_threads(3);
  ASSERT_TRUE(squares_are_right(64));
  std::atomic<int> stage = 0;
  std::thread caller([&] {
    run_tasks(default_context(), 2, 2, [&](int64_t, int) {
      for (++stage; stage < 3;) std::this_thread::yield();
    });
  });
  while (stage < 2) std::this_thread::yield();
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    // ThreadSanitizer would take a thread on a stack of the parent's for the parent's own.
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 64 << 20);
    pthread_setattr_default_np(&attributes);
    set_num_threads(2);
    _exit(squares_are_right(500) && sum_below(100) == 4950 ? 0 : 1);
  }
  ++stage;
  caller.join();
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(squares_are_right(500));
}

TEST(ThreadCount, TakesTheTightestCgroupQuota) {
  const std::filesystem::path root = testing::TempDir() + "cgroup" + std::to_string(getpid());
  const auto write = [&](const char* file, const char* text) {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  };
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(cgroup_cpu_limit(root), std::nullopt);
  write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(cgroup_cpu_limit(root), 3);

  write("proc/self/cgroup", "5:cpuset:/pod\n4:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cgroup_cpu_limit(root), 1);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace tilewright::cpu
