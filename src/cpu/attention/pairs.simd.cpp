#include "cpu/attention/pairs.hpp"

#include "cpu/simd/math.hpp"

TW_TARGET_BEGIN
namespace {

// The values of a row from `at` on, as bfloat16 in the upper half of each lane. Finite values stay
// finite, so that a hidden one cannot turn into NaN.
template <class T>
TW_INLINE U32 load_rounded(const T* row, int64_t at, int64_t columns) {
  const F32 value = at + kLanes <= columns ? load(row + at) : load_first(row + at, columns - at);
  const U32 bits = bit_cast<U32>(value);
  if constexpr (std::is_same_v<T, BFloat16>) return bits;
  const U32 rounded = bits + 0x7fffU + (bits >> 16 & 1U);
  // Adding zero makes NaN quiet, which shows in the upper half.
  return magnitude_of(value) < 0x1.ffp127F ? rounded : bit_cast<U32>(value + 0.0F);
}

TW_INLINE U32 join_upper_halves(U32 first, U32 second) {
  return first >> 16 | (second & 0xffff0000U);
}

template <int First>
struct EveryOther {
  static constexpr int source(int lane, int /*lanes*/) { return 2 * lane + First; }
};

// Calls visit(some dense rows of a T, the number of the first) until all have been visited.
template <class Visitor>
void visit_as_dense(const Rows& rows, FloatRows staged, Visitor visit) {
  const bool is_in_place = rows.is_dense() && !is_quantized(rows.dtype);
  const int64_t step = is_in_place ? rows.count : kStagedRows;
  int64_t offsets[kStagedRows];
  for (int64_t i = 0; i < kStagedRows; ++i) offsets[i] = i * staged.stride * int64_t{sizeof(float)};
  for (int64_t first = 0; first < rows.count; first += step) {
    Rows some = rows;
    some.offsets += first;
    some.count = std::min(step, rows.count - first);
    if (!is_in_place) {
      load_rows(some, staged.data, staged.stride);
      some.base = reinterpret_cast<const std::byte*>(staged.data);
      some.offsets = offsets;
      some.dtype = DType::f32;
    }
    visit_narrow_float(some.dtype, [&]<class T>() { visit.template operator()<T>(some, first); });
  }
}

// Also fetches a later row: hardware prefetchers lose track of short rows that lie far apart.
template <class T>
TW_INLINE const T* start_row(const Rows& rows, int64_t row) {
  constexpr int64_t kRowsAhead = 8;
  if (row + kRowsAhead < rows.count) {
    prefetch_bytes(rows.base, rows.offsets[row + kRowsAhead], rows.columns * int64_t{sizeof(T)});
  }
  return reinterpret_cast<const T*>(rows.base + rows.offsets[row]);
}

}  // namespace

void load_column_pairs(const Rows& rows, FloatRows tile, FloatRows staged) {
  if (rows.dtype == DType::bf16) return load_bf16_pairs(rows, tile.data, tile.stride);
  visit_as_dense(rows, staged, [tile]<class T>(const Rows some, int64_t first) {
    for (int64_t row = 0; row < some.count; ++row) {
      const T* values = start_row<T>(some, row);
      for (int64_t at = 0; at < some.columns; at += 2 * kLanes) {
        const U32 low = load_rounded(values, at, some.columns);
        const U32 high =
            at + kLanes < some.columns ? load_rounded(values, at + kLanes, some.columns) : U32{};
        store_bits(tile[first + row] + at / 2,
                   join_upper_halves(shuffle<EveryOther<0>>(low, high),
                                     shuffle<EveryOther<1>>(low, high)));
      }
    }
  });
}

void load_row_pairs(const Rows& rows, FloatRows tile, FloatRows staged) {
  visit_as_dense(rows, staged, [tile]<class T>(const Rows some, int64_t first) {
    for (int64_t row = 0; row < some.count; row += 2) {
      const T* even = start_row<T>(some, row);
      const T* odd = row + 1 < some.count ? start_row<T>(some, row + 1) : nullptr;
      for (int64_t at = 0; at < some.columns; at += kLanes) {
        store_bits(tile[(first + row) / 2] + at,
                   join_upper_halves(load_rounded(even, at, some.columns),
                                     odd ? load_rounded(odd, at, some.columns) : U32{}));
      }
    }
  });
}

TW_TARGET_END
