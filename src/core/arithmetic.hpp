#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

namespace tilewright {

using std::int64_t;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLowestFloat = std::numeric_limits<float>::lowest();
inline constexpr int64_t kCacheLine = 64;

// For non-negative values.
constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }
constexpr int64_t round_down(int64_t value, int64_t step) { return value / step * step; }

// The half-open range [begin, end).
struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
};

inline Range intersect(Range a, Range b) {
  return {a.begin > b.begin ? a.begin : b.begin, a.end < b.end ? a.end : b.end};
}

// The index-th piece when `whole` is cut into pieces of `step`.
inline Range piece(Range whole, int64_t step, int64_t index) {
  return intersect(whole, {whole.begin + index * step, whole.begin + (index + 1) * step});
}

}  // namespace tilewright
