// Interleaves rows of blocks into panels, and takes them out again.
#pragma once

#include <algorithm>

#include "cpu/formats/format.hpp"
#include "cpu/matrix.hpp"

TW_TARGET_BEGIN

// The rows that one vector of a panel is read from. The last row stands in for any beyond it.
class LaneRows {
 public:
  TW_INLINE LaneRows(const Plane& plane, int64_t rows, int vector) {
    TW_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      rows_[lane] =
          plane.data + std::min<int64_t>(vector * kLanes + lane, rows - 1) * plane.row_stride;
    }
  }

  TW_INLINE const std::byte* operator[](int lane) const { return rows_[lane]; }

  // Stores the four words at `offset` of every row as four vectors, kPanelColumns words apart.
  // The loads fill whole segments, which leaves two shuffles for each vector.
  TW_INLINE void interleave_quad(int64_t offset, std::byte* to) const {
    U32 quad[4];
    TW_UNROLL
    for (int row = 0; row < 4; ++row) quad[row] = load_segments(rows_ + row, 4, offset);
    transpose_segments(quad);
    TW_UNROLL
    for (int word = 0; word < 4; ++word) store_bits(to + word * 4 * kPanelColumns, quad[word]);
  }

 private:
  const std::byte* rows_[kLanes];
};

// A block's words, and the field of under four bytes that comes before or after them.
template <DType Type>
struct BlockFields {
  static constexpr int kBytes = size_of(Type);
  static constexpr int kWordBytes = kBytes / 4 * 4;
  static constexpr int kWordsAt = BlockFormat<Type>::kWordsAt;
  static constexpr int kQuads = ceil_div(kWordBytes, 16);
  static constexpr int kShortBytes = kBytes % 4;
  static constexpr int kShortAt = kWordsAt == 0 ? kWordBytes : 0;
};

// Writes `blocks` interleaved blocks for up to kPanelColumns rows. It calls on_quad() for every 16
// bytes, or about, of a vector's rows.
template <DType Type, class OnQuad>
TW_INLINE void interleave_blocks(const Plane& from, int64_t rows, int64_t blocks, std::byte* panel,
                                 OnQuad on_quad) {
  using F = BlockFields<Type>;
  const int64_t block_stride = from.column_stride;
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    const LaneRows lanes(from, rows, vector);
    std::byte* to = panel;
    int64_t at = 0;
    for (int64_t left = blocks; left > 0; --left) {
      TW_UNROLL
      for (int next = 0; next < F::kWordBytes; next += 16) {
        on_quad();
        const int offset = F::kWordsAt + std::min(next, F::kWordBytes - 16);
        lanes.interleave_quad(at + offset, to + offset * kPanelColumns + vector * kVectorBytes);
      }
      std::byte* shorts =
          opaque(to + F::kShortAt * kPanelColumns + vector * kLanes * F::kShortBytes);
      TW_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        std::memcpy(shorts + lane * F::kShortBytes, lanes[lane] + at + F::kShortAt, F::kShortBytes);
        keep_order();  // Or the compiler would assemble a vector, in the units that are busiest.
      }
      at += block_stride;
      to += F::kBytes * kPanelColumns;
    }
  }
}

// Copies one column of a panel back into a dense row of blocks.
template <DType Type>
void extract_blocks(const std::byte* panel, int64_t column, int64_t blocks, std::byte* row) {
  using F = BlockFields<Type>;
  for (; blocks > 0; --blocks, panel += F::kBytes * kPanelColumns, row += F::kBytes) {
    for (int offset = F::kWordsAt; offset < F::kWordsAt + F::kWordBytes; offset += 4) {
      std::memcpy(row + offset, panel + offset * kPanelColumns + column * 4, 4);
    }
    std::memcpy(row + F::kShortAt, panel + F::kShortAt * kPanelColumns + column * F::kShortBytes,
                F::kShortBytes);
  }
}

TW_TARGET_END
