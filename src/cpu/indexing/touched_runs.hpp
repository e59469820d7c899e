// Sorts a box's updates by where they go, so that a scatter which accumulates outside its table
// costs as much as its updates, however large the table is.
#pragma once

#include <span>

#include "cpu/indexing/boxes.hpp"

namespace tilewright::cpu {

// A run is one entry's elements in a row of lanes that share an index, or else one element.
class TouchedRuns {
 public:
  struct Touch {
    std::byte* values;
    Touch* next;  // Of the same run, in step order.
  };

  struct Run {
    std::byte* start;
    Touch *first, *last;
  };

  static int64_t width_of(const Box& box) { return box.columns.index == 0 ? box.columns.count : 1; }

  // Whether visiting each run beats a pass over all entries.
  static bool are_few(const Box& box, int64_t entries);

  // Measures the scratch memory, if given none.
  TouchedRuns(const Box& box, std::byte* scratch);

  // Leaves out the updates of other entries. The box's table starts at entries.begin.
  std::span<const Run> find(DType index, Range entries);

  int64_t bytes;

 private:
  std::int32_t& bucket_of(const std::byte* start) const;

  const Box& box_;
  int bucket_bits_;
  std::int32_t* buckets_;  // A hash table of the runs' numbers, at most half full.
  Run* runs_;
  Touch* touches_;
};

}  // namespace tilewright::cpu
