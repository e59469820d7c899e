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

template <class Index, int Piece, bool Prefetches>
bool gather_short_rows(const Box& box, std::uint64_t bound, Stores /*stores*/) {
  constexpr int64_t kStepsAhead = 24;
  const int64_t bytes = box.columns.count * box.columns.values;
  const int64_t entry_stride = box.entry_stride;
  const Loop steps = box.steps;
  for (int64_t row = 0; row < box.rows.count; ++row) {
    Place place = box.start.moved(box.rows, row);
    for (int64_t left = steps.count; left > 0; --left, place = place.moved(steps, 1)) {
      if (Prefetches && left > kStepsAhead) {
        const std::uint64_t later = read_as<Index>(place.index + kStepsAhead * steps.index);
        const auto offset = static_cast<int64_t>(std::min(later, bound - 1)) * entry_stride;
        prefetch(place.table, offset);
        prefetch(place.table, offset + bytes - 1);
      }
      const int64_t entry = read_as<Index>(place.index);
      if (static_cast<std::uint64_t>(entry) >= bound) [[unlikely]]
        return false;
      move_short_run<Piece>(place.table + entry * entry_stride, place.values, bytes);
    }
  }
  return true;
}

// Plain loads, which the gather instructions of x86 do not beat. With `Packs`, the values are dense
// and are stored a few at a time.
template <class T, class Index, bool Checks, bool Packs>
TW_INLINE bool gather_run(Place place, Loop loop, int64_t entry_stride, std::uint64_t bound) {
  constexpr int kTogether = 4;
  const auto take = [&]<int Count>() TW_INLINE_LAMBDA {
    T values[Count];
    TW_UNROLL
    for (int i = 0; i < Count; ++i) {
      const int64_t entry = read_as<Index>(place.index + i * loop.index);
      if (Checks && static_cast<std::uint64_t>(entry) >= bound) [[unlikely]]
        return false;
      values[i] = read_as<T>(place.table + i * loop.table + entry * entry_stride);
    }
    if constexpr (Packs && Count == kTogether) {
      store_bits(place.values, Vector<T, kTogether>{values[0], values[1], values[2], values[3]});
    } else {
      TW_UNROLL
      for (int i = 0; i < Count; ++i) {
        write_as(place.values + i * loop.values, values[i]);
        keep_order();
      }
    }
    place = place.moved(loop, Count);
    return true;
  };
  for (; loop.count >= kTogether; loop.count -= kTogether) {
    if (!take.template operator()<kTogether>()) return false;
  }
  for (; loop.count > 0; --loop.count) {
    if (!take.template operator()<1>()) return false;
  }
  return true;
}

template <class T, class Index, bool Checks>
bool gather_elements(const Box& box, std::uint64_t bound, Stores /*stores*/) {
  constexpr int64_t kSize = sizeof(T);
  const std::array loops = box.loops();
  const Loop inner = loops[2];
  const int64_t entry_stride = box.entry_stride;
  const bool is_dense = inner.values == kSize && inner.index == sizeof(Index);
  bool in_range = true;
  const auto gather_runs = [&]<bool Packs>(Loop loop, int64_t stride) TW_INLINE_LAMBDA {
    for_each_run(box.start, loops, [&](Place place, int64_t count) TW_INLINE_LAMBDA {
      loop.count = count;
      in_range &= gather_run<T, Index, Checks, Packs>(place, loop, stride, bound);
    });
  };
  // The usual cases get constant strides: along dim, across it, and with one index for a run.
  if (is_dense && inner.table == 0 && entry_stride == kSize) {
    gather_runs.template operator()<kSize == 2 || kSize == 4>({0, kSize, sizeof(Index), 0}, kSize);
  } else if (is_dense && inner.table == kSize) {
    gather_runs.template operator()<false>({0, kSize, sizeof(Index), kSize}, entry_stride);
  } else if (inner.index == 0) {
    gather_runs.template operator()<false>({0, inner.values, 0, inner.table}, entry_stride);
  } else {
    gather_runs.template operator()<false>(inner, entry_stride);
  }
  return in_range;
}

using BoxGather = bool (*)(const Box& box, std::uint64_t bound, Stores stores);

template <class Index>
BoxGather choose_gather(const Box& box, int64_t size, bool is_cached, bool is_checked) {
  if (!box.moves_rows(size, size)) {
    return visit_size(size, [=]<class T>() {
      return is_checked ? &gather_elements<T, Index, false> : &gather_elements<T, Index, true>;
    });
  }
  if (box.columns.count * size > kLongestShortRun) {
    return is_cached ? &gather_rows<Index, false> : &gather_rows<Index, true>;
  }
  return visit_piece(box.columns.count * size, [=]<int Piece>() {
    return is_cached ? &gather_short_rows<Index, Piece, false>
                     : &gather_short_rows<Index, Piece, true>;
  });
}

}  // namespace

void run_gather(const GatherProblem& problem, Context& context) {
  const IndexedAccess& access = problem.access;
  const bool is_checked = !problem.out_is_fresh || problem.check.bound == 0;
  if (is_checked) check_indices(problem.check, context);

  const int64_t size = size_of(access.table.dtype);
  const Stores stores = exceeds_cache(2 * element_count(access.values.sizes) * size)
                            ? Stores::streaming
                            : Stores::cached;
  // With room to spare in the cache, prefetches would only cost time.
  const bool is_cached =
      stores == Stores::cached && !exceeds_cache(6 * element_count(access.table.sizes) * size);
  const int workers = workers_for(context, nanoseconds_for(access));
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
      return choose_gather<Index>(box, size, is_cached, is_checked);
    });
    const Stores row_stores = stores_for_rows(stores, box.columns.count * size, 16);
    if (!gather_box(box, problem.check.bound, row_stores)) in_range = false;
    if (stores == Stores::streaming) finish_streaming();
  });
  if (!in_range) check_indices(problem.check, context);
}

TW_TARGET_END
