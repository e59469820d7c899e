#pragma once

#include <algorithm>
#include <atomic>

#include "core/arithmetic.hpp"
#include "core/float_mode.hpp"
#include "tilewright/context.hpp"

namespace tilewright::cpu {

// How many threads are worth waking for work that would take one thread about this long.
inline int workers_for(const Context& context, double nanoseconds) {
  constexpr double kLeastShare = 4000;
  if (nanoseconds < 2 * kLeastShare) return 1;
  const double available = std::max(context.executor().concurrency(), 1);
  return static_cast<int>(std::min(nanoseconds / kLeastShare, available));
}

// Calls body(task, worker) for each task below `count`, with worker below `workers`. Tasks start
// in order, each on the first worker to be free. The body must not throw.
template <class Body>
void run_tasks(const Context& context, int workers, int64_t count, const Body& body) {
  workers = static_cast<int>(std::min<int64_t>(workers, count));
  if (workers <= 1) {
    const DefaultFloatMode mode;
    for (int64_t task = 0; task < count; ++task) body(task, 0);
    return;
  }
  struct Job {
    const Body& body;
    int64_t count;
    std::atomic<int64_t> next;
  } job{body, count, workers};
  // A worker's first task is fixed, so that a repeated small call finds its data in the same cache.
  const auto work = [](void* data, int worker) {
    const DefaultFloatMode mode;
    Job& shared = *static_cast<Job*>(data);
    for (int64_t task = worker; task < shared.count; task = shared.next++)
      shared.body(task, worker);
  };
  context.executor().parallel_for(workers, work, &job);
}

// Like run_tasks, but each worker goes through its own run of tasks before it helps the others.
// From one call to the next, most of the data then stays with one core and its caches.
template <class Body>
void run_tasks_by_region(const Context& context, int workers, int64_t count, const Body& body) {
  constexpr int kMaxRegions = 32;
  if (workers <= 1 || count <= workers) return run_tasks(context, workers, count, body);
  const int regions = std::min(workers, kMaxRegions);
  const auto start_of = [&](int region) { return count * region / regions; };
  std::atomic<int64_t> next[kMaxRegions];
  for (int region = 0; region < regions; ++region) next[region] = start_of(region);
  run_tasks(context, workers, workers, [&](int64_t, int worker) {
    const int own = worker * regions / workers;
    for (int i = 0; i < regions; ++i) {
      const int region = (own + i) % regions;
      const int64_t end = start_of(region + 1);
      for (int64_t task = next[region]++; task < end; task = next[region]++) body(task, worker);
    }
  });
}

// Calls body(range, worker) on pieces of [0, count) whose starts are multiples of `grain`.
template <class Body>
void run_ranges(const Context& context, int workers, int64_t count, int64_t grain,
                int64_t pieces_per_worker, const Body& body) {
  if (count == 0) return;
  const int64_t pieces = workers == 1 ? 1 : workers * pieces_per_worker;
  const int64_t step = round_up(ceil_div(count, pieces), grain);
  run_tasks_by_region(context, workers, ceil_div(count, step), [&](int64_t task, int worker) {
    body(piece({0, count}, step, task), worker);
  });
}

}  // namespace tilewright::cpu
