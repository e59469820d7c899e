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

// For a loop that cannot be vectorised. A choice between floats would become a branch there.
template <Reduce How, class T>
TW_INLINE T join_one(T old, T value) {
  if constexpr (std::is_floating_point_v<T> && (How == Reduce::amin || How == Reduce::amax)) {
    using Lanes = Vector<T, 16 / sizeof(T)>;
    return join<How>(old - Lanes{}, value - Lanes{})[0];
  } else {
    return join<How>(old, value);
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

using Loops = std::array<Loop, 3>;
using ElementsUpdate = void (*)(const Place& start, const Loops& loops, int64_t entry_stride);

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
TW_INLINE void update_run(Place place, Loop loop, int64_t entry_stride) {
  // With the addresses known first, no load has to guess whether it follows a store to its place.
  const auto apply = [&]<int Count>() TW_INLINE_LAMBDA {
    std::byte* elements[Count];
    TW_UNROLL
    for (std::byte*& element : elements) {
      element = place.table + read_as<Index>(place.index) * entry_stride;
      place = place.moved({0, 0, loop.index, loop.table}, 1);
    }
    TW_UNROLL
    for (std::byte* element : elements) {
      write_as(element, join_one<How>(read_as<T>(element), read_update<T, Value>(place.values)));
      place.values += loop.values;
    }
  };
  for (; loop.count >= 4; loop.count -= 4) apply.template operator()<4>();
  for (; loop.count > 0; --loop.count) apply.template operator()<1>();
}

template <Reduce How, class T, class Value, class Index>
void update_elements(const Place& start, const Loops& loops, int64_t entry_stride) {
  const Loop inner = loops[2];
  // The commonest ops get constant strides where they run along a dense dim.
  const bool is_dense = (How == Reduce::none || How == Reduce::sum) &&
                        inner.values == sizeof(Value) && inner.index == sizeof(Index) &&
                        inner.table == 0 && entry_stride == sizeof(T);
  for_each_run(start, loops, [&](Place place, int64_t count) TW_INLINE_LAMBDA {
    is_dense ? update_run<How, T, Value, Index>(place, {count, sizeof(Value), sizeof(Index), 0},
                                                sizeof(T))
             : update_run<How, T, Value, Index>(
                   place, {count, inner.values, inner.index, inner.table}, entry_stride);
  });
}

// For a thread that has only some entries. A branch on each index would be mispredicted, so its
// updates are listed first. `update_listed` takes int64 indices.
template <class Bits, class Index>
void update_own(Place place, Loop loop, int64_t entry_stride, Range entries,
                ElementsUpdate update_listed) {
  constexpr int64_t kListed = 512;
  constexpr Loop kOnce{1, 0, 0, 0};
  for (; loop.count > 0; loop.count -= kListed) {
    int64_t offsets[kListed];
    Bits values[kListed];
    int64_t count = 0;
    Place at = place;
    for (int64_t left = std::min(loop.count, kListed); left > 0; --left, at = at.moved(loop, 1)) {
      const int64_t entry = read_as<Index>(at.index) - entries.begin;
      offsets[count] = at.table - place.table + entry * entry_stride;
      values[count] = read_as<Bits>(at.values);
      count += static_cast<std::uint64_t>(entry) < static_cast<std::uint64_t>(entries.size());
    }
    update_listed(
        {reinterpret_cast<std::byte*>(values), reinterpret_cast<std::byte*>(offsets), place.table},
        {kOnce, kOnce, Loop{count, sizeof(Bits), sizeof(int64_t), 0}}, 1);
    place = at;
  }
}

struct Updaters {
  RowUpdate row;
  ElementsUpdate elements;
};

template <Reduce How, class Value>
Updaters updaters_of(DType index) {
  using T = std::conditional_t<kIsHalf<Value>, float, Value>;
  return {update_row<How, T, Value>, index == DType::i32
                                         ? update_elements<How, T, Value, std::int32_t>
                                         : update_elements<How, T, Value, int64_t>};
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
  if (box.moves_rows(size_of(update.values), size_of(update.table)))
    return update_rows(box, update, row_update_for(update));
  // Along one lane with few entries, each update would wait for the one before.
  const bool steps_collide = update.reduce != Reduce::none && update.entries.size() <= 4;
  const std::array loops = steps_collide ? box.loops(128) : box.loops();
  if (!update.may_skip) return updaters_for(update).elements(box.start, loops, box.entry_stride);
  Update listed = update;
  listed.index = DType::i64;
  const ElementsUpdate update_listed = updaters_for(listed).elements;
  const auto own = visit_size(size_of(update.values), [&]<class Bits>() {
    return visit_index(update.index, []<class Index>() { return &update_own<Bits, Index>; });
  });
  for_each_run(box.start, loops, [&](Place place, int64_t count) {
    own(place, {count, loops[2].values, loops[2].index, loops[2].table}, box.entry_stride,
        update.entries, update_listed);
  });
}

TW_TARGET_END
