// The inner loops of scatter.

#include "cpu/indexing/kernels.hpp"

TW_TARGET_BEGIN
namespace {

template <Reduce How, class T>
TW_INLINE T join(T old, T value) {
  if constexpr (How == Reduce::none) {
    return value;
  } else if constexpr (std::is_same_v<T, Bool>) {
    const bool is_any = How == Reduce::sum || How == Reduce::amax;
    return {static_cast<std::uint8_t>(is_any ? (old.byte | value.byte) != 0
                                             : (old.byte != 0) & (value.byte != 0))};
  } else if constexpr (How == Reduce::amin) {
    return ((value < old) | (value != value)) ? value : old;
  } else if constexpr (How == Reduce::amax) {
    return ((value > old) | (value != value)) ? value : old;
  } else {
    // Unsigned arithmetic wraps, where signed overflow would be undefined.
    using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
    return static_cast<T>(How == Reduce::sum ? static_cast<Wide>(old) + static_cast<Wide>(value)
                                             : static_cast<Wide>(old) * static_cast<Wide>(value));
  }
}

template <class T, class Value>
TW_INLINE T read_update(const void* address) {
  if constexpr (std::is_same_v<Value, Float16>) {
    return from_float16(U16{read_as<std::uint16_t>(address)})[0];  // One instruction.
  } else {
    return static_cast<T>(read_as<Value>(address));
  }
}

using RunUpdate = void (*)(Place place, Loop loop, int64_t entry_stride, const Update& update);

// T is the type of the table, and Value that of the updates.
template <Reduce How, class T, class Value>
void update_row(std::byte* row, const std::byte* values, int64_t count) {
  T* __restrict to = reinterpret_cast<T*>(row);
  const Value* __restrict from = reinterpret_cast<const Value*>(values);
  int64_t at = 0;
  if constexpr (kIsHalf<Value>) {
    for (; at + kLanes <= count; at += kLanes)
      store(to + at, join<How>(load(to + at), load(from + at)));
  }
  for (; at < count; ++at) to[at] = join<How>(to[at], read_update<T, Value>(from + at));
}

template <Reduce How, class T, class Value, class Index>
void update_run(Place place, Loop loop, int64_t entry_stride, const Update& update) {
  const auto apply = [&](std::byte* element, int64_t at) TW_INLINE_LAMBDA {
    write_as(element, join<How>(read_as<T>(element),
                                read_update<T, Value>(place.values + at * loop.values)));
  };
  const auto entry_at = [&](int64_t at) TW_INLINE_LAMBDA -> int64_t {
    return read_as<Index>(place.index + at * loop.index);
  };
  if (!update.may_skip) {
    TW_PRAGMA(GCC unroll 2)
    for (int64_t at = 0; at < loop.count; ++at)
      apply(place.table + at * loop.table + entry_at(at) * entry_stride, at);
    return;
  }
  // A branch on each index would be mispredicted, so this thread's updates are listed first.
  constexpr int64_t kListed = 256;
  const Range entries = update.entries;
  for (int64_t first = 0; first < loop.count; first += kListed) {
    int64_t own[kListed];
    int64_t count = 0;
    for (int64_t at = first; at < std::min(first + kListed, loop.count); ++at) {
      own[count] = at;
      count += static_cast<std::uint64_t>(entry_at(at) - entries.begin) <
               static_cast<std::uint64_t>(entries.size());
    }
    for (const int64_t at : std::span(own, count)) {
      apply(place.table + at * loop.table + (entry_at(at) - entries.begin) * entry_stride, at);
    }
  }
}

struct Updaters {
  RowUpdate row;
  RunUpdate run;
};

template <Reduce How, class Value>
Updaters updaters_of(DType index) {
  using T = std::conditional_t<kIsHalf<Value>, float, Value>;
  return {update_row<How, T, Value>, index == DType::i32 ? update_run<How, T, Value, std::int32_t>
                                                         : update_run<How, T, Value, int64_t>};
}

Updaters updaters_for(const Update& update) {
  if (update.reduce == Reduce::none) {
    return visit_size(size_of(update.table),
                      [&]<class T>() { return updaters_of<Reduce::none, T>(update.index); });
  }
  return visit_dtype(update.values, [&]<class T>() {
    if (update.reduce == Reduce::sum) return updaters_of<Reduce::sum, T>(update.index);
    if (update.reduce == Reduce::prod) return updaters_of<Reduce::prod, T>(update.index);
    if (update.reduce == Reduce::amin) return updaters_of<Reduce::amin, T>(update.index);
    return updaters_of<Reduce::amax, T>(update.index);
  });
}

void update_rows(const Box& box, const Update& update, RowUpdate update_one) {
  const int64_t lead = std::min<int64_t>(box.columns.count * box.columns.table, 1024);
  constexpr int64_t kStepsAhead = 12;
  for (int64_t row = 0; row < box.rows.count; ++row) {
    const Place start = box.start.moved(box.rows, row);
    // Negative for another thread's entry.
    const auto own_entry = [&](int64_t step) TW_INLINE_LAMBDA {
      const std::byte* index = start.index + step * box.steps.index;
      const int64_t entry =
          update.index == DType::i32 ? read_as<std::int32_t>(index) : read_as<int64_t>(index);
      return entry < update.entries.end ? entry - update.entries.begin : -1;
    };
    for (int64_t step = 0; step < box.steps.count; ++step) {
      if (const int64_t later = step + kStepsAhead;
          later < box.steps.count && own_entry(later) >= 0) {
        prefetch_bytes(start.table, own_entry(later) * box.entry_stride, lead);
        prefetch_bytes(start.values, later * box.steps.values, lead);
      }
      const int64_t entry = own_entry(step);
      if (entry < 0) continue;
      update_one(start.table + entry * box.entry_stride, start.values + step * box.steps.values,
                 box.columns.count);
    }
  }
}

}  // namespace

RowUpdate row_update_for(const Update& update) { return updaters_for(update).row; }

void update_box(const Box& box, const Update& update) {
  const Updaters updaters = updaters_for(update);
  if (box.moves_rows(size_of(update.values), size_of(update.table)))
    return update_rows(box, update, updaters.row);
  const std::array loops = box.loops();
  for_each_run(box.start, loops,
               [&](Place place) { updaters.run(place, loops[2], box.entry_stride, update); });
}

TW_TARGET_END
