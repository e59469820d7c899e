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

using RowUpdate = void (*)(std::byte* row, const std::byte* values, int64_t count);
using RunUpdate = void (*)(Place place, Loop loop, int64_t entry_stride, const Update& update);

template <Reduce How, class T>
void update_row(std::byte* row, const std::byte* values, int64_t count) {
  T* __restrict to = reinterpret_cast<T*>(row);
  const T* __restrict from = reinterpret_cast<const T*>(values);
  for (int64_t at = 0; at < count; ++at) to[at] = join<How>(to[at], from[at]);
}

template <Reduce How, class T, class Index>
void update_run(Place place, Loop loop, int64_t entry_stride, const Update& update) {
  const auto apply = [&](std::byte* element, int64_t at) TW_INLINE_LAMBDA {
    write_as(element, join<How>(read_as<T>(element), read_as<T>(place.values + at * loop.values)));
  };
  const auto entry_at = [&](int64_t at) TW_INLINE_LAMBDA -> int64_t {
    return read_as<Index>(place.index + at * loop.index);
  };
  if (update.takes_all) {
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

Updaters updaters_for(const Update& update) {
  const auto make = [&]<Reduce How, class T>() -> Updaters {
    return {update_row<How, T>, update.index == DType::i32 ? update_run<How, T, std::int32_t>
                                                           : update_run<How, T, int64_t>};
  };
  if (update.reduce == Reduce::none) {
    return visit_size(size_of(update.table),
                      [&]<class T>() { return make.template operator()<Reduce::none, T>(); });
  }
  return visit_dtype(update.table, [&]<class Stored>() {
    using T = std::conditional_t<kIsHalf<Stored>, float, Stored>;
    if (update.reduce == Reduce::sum) return make.template operator()<Reduce::sum, T>();
    if (update.reduce == Reduce::prod) return make.template operator()<Reduce::prod, T>();
    if (update.reduce == Reduce::amin) return make.template operator()<Reduce::amin, T>();
    return make.template operator()<Reduce::amax, T>();
  });
}

// Calls visit(place, loop) on the run, or on pieces of it whose values were widened to float32.
template <class Visitor>
TW_INLINE void with_table_values(Place place, Loop loop, const Update& update, Visitor visit) {
  if (update.values == update.table) return visit(place, loop);
  constexpr int64_t kPiece = 256;
  alignas(kCacheLine) std::byte widened[kPiece * sizeof(float)];
  alignas(kCacheLine) std::byte spare[kPiece * 16];
  for (int64_t first = 0; first < loop.count; first += kPiece) {
    const Extent piece{1, std::min(kPiece, loop.count - first)};
    const Place part = place.moved(loop, first);
    transfer_tile({part.values, 0, loop.values}, update.values,
                  dense_plane(widened, piece, sizeof(float)), DType::f32, piece, Stores::cached,
                  spare);
    visit(Place{widened, part.index, part.table},
          Loop{piece.columns, sizeof(float), loop.index, loop.table});
  }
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
      Place place = start.moved(box.steps, step);
      place.table += entry * box.entry_stride;
      with_table_values(place, box.columns, update, [&](Place part, Loop loop) {
        update_one(part.table, part.values, loop.count);
      });
    }
  }
}

}  // namespace

void update_box(const Box& box, const Update& update) {
  const Updaters updaters = updaters_for(update);
  if (box.moves_rows(size_of(update.values), size_of(update.table)))
    return update_rows(box, update, updaters.row);
  const std::array loops = box.loops();
  for_each_run(box.start, loops, [&](Place place) {
    with_table_values(place, loops[2], update, [&](Place part, Loop loop) {
      updaters.run(part, loop, box.entry_stride, update);
    });
  });
}

TW_TARGET_END
