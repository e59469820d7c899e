#include "cpu/indexing/touched_runs.hpp"

#include <bit>

#include "core/element.hpp"
#include "core/workspace.hpp"

namespace tilewright::cpu {
namespace {

constexpr std::int32_t kNoRun = -1;

int64_t touches_of(const Box& box) {
  return box.rows.count * box.steps.count * (box.columns.count / TouchedRuns::width_of(box));
}

}  // namespace

bool TouchedRuns::are_few(const Box& box, int64_t entries) {
  constexpr int64_t kElementsWorthOneRun = 200;
  constexpr int64_t kMostTouches = int64_t{1} << 19;  // It bounds the scratch memory.
  const int64_t width = width_of(box);
  return touches_of(box) <= kMostTouches &&
         box.steps.count * (width + kElementsWorthOneRun) < entries * width;
}

TouchedRuns::TouchedRuns(const Box& box, std::byte* scratch) : box_(box) {
  const int64_t touches = touches_of(box);
  bucket_bits_ = std::countr_zero(std::bit_ceil(static_cast<std::uint64_t>(2 * touches)));
  Carver carver(scratch);
  buckets_ = carver.take<std::int32_t>(int64_t{1} << bucket_bits_);
  runs_ = carver.take<Run>(touches);
  touches_ = carver.take<Touch>(touches);
  bytes = carver.used();
}

// The bucket that holds the number of the run which starts there, or should.
inline std::int32_t& TouchedRuns::bucket_of(const std::byte* start) const {
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  std::uint64_t at = reinterpret_cast<std::uintptr_t>(start) * kGoldenRatio;
  at = (at ^ at >> 32) * kGoldenRatio >> (64 - bucket_bits_);
  while (buckets_[at] != kNoRun && runs_[buckets_[at]].start != start) {
    at = (at + 1) & ((std::uint64_t{1} << bucket_bits_) - 1);
  }
  return buckets_[at];
}

std::span<const TouchedRuns::Run> TouchedRuns::find(DType index, Range entries) {
  std::fill_n(buckets_, int64_t{1} << bucket_bits_, kNoRun);
  std::int32_t count = 0;
  Touch* unused = touches_;
  const auto add = [&](const Place& place) {
    const int64_t entry =
        index == DType::i32 ? read_as<std::int32_t>(place.index) : read_as<int64_t>(place.index);
    if (entry < entries.begin || entry >= entries.end) return;
    Touch* touch = unused++;
    *touch = {place.values, nullptr};
    std::byte* start = place.table + (entry - entries.begin) * box_.entry_stride;
    if (std::int32_t& number = bucket_of(start); number == kNoRun) {
      number = count++;
      runs_[number] = {start, touch, touch};
    } else {
      runs_[number].last->next = touch;
      runs_[number].last = touch;
    }
  };
  const int64_t width = width_of(box_);
  for (int64_t row = 0; row < box_.rows.count; ++row) {
    for (int64_t step = 0; step < box_.steps.count; ++step) {
      const Place place = box_.start.moved(box_.rows, row).moved(box_.steps, step);
      for (int64_t column = 0; column < box_.columns.count; column += width) {
        add(place.moved(box_.columns, column));
      }
    }
  }
  return {runs_, static_cast<std::size_t>(count)};
}

}  // namespace tilewright::cpu
