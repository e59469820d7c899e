#include "cpu/indexing/kernels.hpp"

TW_TARGET_BEGIN
namespace {

// All kinds of box stop and return false at an index that is out of range.

template <class Index, bool Prefetches>
bool gather_rows(const Box& box, std::uint64_t bound, Stores stores) {
  const int64_t bytes = box.columns.count * box.columns.values;
  const int64_t entry_stride = box.entry_stride;
  const Loop steps = box.steps;
  // The next rows are fetched meanwhile, up to the distance that copy_bytes covers itself.
  const int64_t lead = Prefetches ? std::min(bytes, kPrefetchDistance) : bytes;
  const int64_t steps_ahead = ceil_div(kPrefetchDistance, std::max(lead, 4 * kCacheLine));
  for (int64_t row = 0; row < box.rows.count; ++row) {
    const Place start = box.start.moved(box.rows, row);
    const auto entry_at = [&](int64_t step) -> int64_t {
      return read_as<Index>(start.index + step * steps.index);
    };
    const auto is_valid = [&](int64_t step) {
      return static_cast<std::uint64_t>(entry_at(step)) < bound;
    };
    for (int64_t step = 0; step < steps.count; ++step) {
      if (!is_valid(step)) return false;
      const std::byte* source = start.table + entry_at(step) * entry_stride;
      const std::byte* next = nullptr;
      if constexpr (Prefetches) {
        const int64_t later = step + steps_ahead;
        const bool has_next = later < steps.count && is_valid(later);
        next = has_next ? start.table + entry_at(later) * entry_stride : source;
      }
      std::byte* target = start.values + step * steps.values;
      if (bytes > lead) copy_bytes(source, target, bytes - lead, stores);
      copy_bytes(source + bytes - lead, target + bytes - lead, lead, stores, next);
    }
  }
  return true;
}

// Plain loads: one element a cycle or so, which the gather instructions of x86 do not beat.
template <class T, class Index>
TW_INLINE bool gather_run(Place place, Loop loop, int64_t entry_stride, std::uint64_t bound) {
  TW_PRAGMA(GCC unroll 4)
  for (int64_t at = 0; at < loop.count; ++at) {
    const int64_t entry = read_as<Index>(place.index + at * loop.index);
    if (static_cast<std::uint64_t>(entry) >= bound) [[unlikely]]
      return false;
    write_as(place.values + at * loop.values,
             read_as<T>(place.table + at * loop.table + entry * entry_stride));
  }
  return true;
}

template <class T, class Index>
bool gather_elements(const Box& box, std::uint64_t bound, Stores /*stores*/) {
  constexpr int64_t kSize = sizeof(T);
  const std::array loops = box.loops();
  const Loop inner = loops[2];
  const int64_t entry_stride = box.entry_stride;
  const bool is_dense = inner.values == kSize && inner.index == sizeof(Index);
  bool in_range = true;
  const auto gather_runs = [&](Loop loop, int64_t stride) TW_INLINE_LAMBDA {
    for_each_run(box.start, loops, [&](Place place) TW_INLINE_LAMBDA {
      in_range &= gather_run<T, Index>(place, loop, stride, bound);
    });
  };
  // The two usual cases get constant strides: along dim, and across it.
  if (is_dense && inner.table == 0 && entry_stride == kSize) {
    gather_runs({inner.count, kSize, sizeof(Index), 0}, kSize);
  } else if (is_dense && inner.table == kSize) {
    gather_runs({inner.count, kSize, sizeof(Index), kSize}, entry_stride);
  } else {
    gather_runs(inner, entry_stride);
  }
  return in_range;
}

}  // namespace

void run_gather(const GatherProblem& problem, Context& context) {
  const IndexedAccess& access = problem.access;
  if (!problem.out_is_fresh || problem.check.bound == 0) check_indices(problem.check, context);

  const int64_t size = size_of(access.table.dtype);
  const Stores stores = exceeds_cache(2 * element_count(access.values.sizes) * size)
                            ? Stores::streaming
                            : Stores::cached;
  // With room to spare in the cache, prefetches would only cost time.
  const bool is_cached =
      stores == Stores::cached && !exceeds_cache(4 * element_count(access.table.sizes) * size);
  const int workers = workers_for(context, access);
  const Boxes boxes(access, /*is_widened=*/false, workers);
  const Range steps{0, access.index.sizes[access.dim]};
  const int64_t steps_per_task =
      ceil_div(steps.size(), workers == 1 ? 1 : ceil_div(int64_t{2} * workers, boxes.count()));
  const int64_t tasks_per_box = ceil_div(steps.size(), steps_per_task);
  std::atomic<bool> in_range = true;
  run_tasks_by_region(context, workers, boxes.count() * tasks_per_box, [&](int64_t task, int) {
    Box box = boxes[task / tasks_per_box];
    const Range some = piece(steps, steps_per_task, task % tasks_per_box);
    box.start = box.start.moved(box.steps, some.begin);
    box.steps.count = some.size();
    const auto gather_box = visit_index(access.index.dtype, [&]<class Index>() {
      if (box.moves_rows(size, size))
        return is_cached ? &gather_rows<Index, false> : &gather_rows<Index, true>;
      return visit_size(size, []<class T>() { return &gather_elements<T, Index>; });
    });
    const Stores row_stores = stores_for_rows(stores, box.columns.count * size, 16);
    if (!gather_box(box, problem.check.bound, row_stores)) in_range = false;
    if (stores == Stores::streaming) finish_streaming();
  });
  if (!in_range) check_indices(problem.check, context);
}

TW_TARGET_END
