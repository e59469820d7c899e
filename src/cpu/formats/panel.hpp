// Interleaves rows of blocks into panels, and takes them out again.
#pragma once

#include <algorithm>

#include "cpu/formats/format.hpp"
#include "cpu/matrix.hpp"

TW_TARGET_BEGIN

// The most words of a row that are interleaved at once.
inline constexpr int kMostWords = kLanes == 16 ? 8 : 4;

// The rows that one vector of a panel is read from. The last row stands in for any beyond it.
class LaneRows {
 public:
  TW_INLINE LaneRows(const Plane& plane, int64_t rows, int vector) {
    const int64_t first = std::min<int64_t>(vector * kLanes, rows - 1);
    rows_[0] = plane.data + first * plane.row_stride;
    TW_UNROLL
    for (int lane = 1; lane < kLanes; ++lane)
      rows_[lane] = rows_[lane - 1] + (lane < rows - first ? plane.row_stride : 0);
  }

  TW_INLINE const std::byte* operator[](int lane) const { return rows_[lane]; }

  // Stores the words at `offset` of every row as vectors, kPanelColumns words apart. The loads
  // fill whole segments, or with 16 lanes pairs of them, which leaves few shuffles.
  template <int Words>
  TW_INLINE void interleave(int64_t offset, std::byte* to) const {
    U32 quads[Words / 4][4];
    TW_UNROLL
    for (int row = 0; row < 4; ++row) {
      if constexpr (Words == 4) {
        quads[0][row] = load_segments(rows_ + row, 4, offset);
      } else {
        const U32 early = load_halves(row, offset);
        const U32 late = load_halves(row + 4, offset);
        quads[0][row] = shuffle<AlternateRuns<4, false>>(early, late);
        quads[1][row] = shuffle<AlternateRuns<4, true>>(early, late);
      }
    }
    TW_UNROLL
    for (int word = 0; word < Words; ++word) {
      if (word % 4 == 0) transpose_segments(quads[word / 4]);
      store_bits(to + word * 4 * kPanelColumns, quads[word / 4][word % 4]);
    }
  }

 private:
  TW_INLINE U32 load_halves(int row, int64_t offset) const {
    return concatenate(load_bits<U16>(rows_[row] + offset),
                       load_bits<U16>(rows_[row + kLanes / 2] + offset));
  }

  const std::byte* rows_[kLanes];
};

// A block's words, and the field of under four bytes that comes before or after them.
template <DType Type>
struct BlockFields {
  static constexpr int kBytes = size_of(Type);
  static constexpr int kWordBytes = kBytes / 4 * 4;
  static constexpr int kWordsAt = BlockFormat<Type>::kWordsAt;
  static constexpr int kPieceBytes = kWordBytes >= 4 * kMostWords ? 4 * kMostWords : 16;
  static constexpr int kPieces = ceil_div(kWordBytes, kPieceBytes);
  static constexpr int kShortBytes = kBytes % 4;
  static constexpr int kShortAt = kWordsAt == 0 ? kWordBytes : 0;
};

// Writes `blocks` interleaved blocks for up to kPanelColumns rows. It calls on_piece() kPieces
// times for each vector of blocks.
template <DType Type, class OnPiece>
TW_INLINE void interleave_blocks(const Plane& from, int64_t rows, int64_t blocks, std::byte* panel,
                                 OnPiece on_piece) {
  using F = BlockFields<Type>;
  const int64_t block_stride = from.column_stride;
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    const LaneRows lanes(from, rows, vector);
    std::byte* to = panel;
    int64_t at = 0;
    for (int64_t left = blocks; left > 0; --left) {
      TW_UNROLL
      for (int next = 0; next < F::kWordBytes; next += F::kPieceBytes) {
        on_piece();
        // The last piece overlaps the one before it.
        const bool is_long = std::min(F::kPieceBytes, F::kWordBytes - next) > 16;
        const int words = is_long ? kMostWords : 4;
        const int offset = F::kWordsAt + std::min(next, F::kWordBytes - 4 * words);
        std::byte* place = to + offset * kPanelColumns + vector * kVectorBytes;
        // NOLINTNEXTLINE(bugprone-branch-clone): they differ on the widest target.
        is_long ? lanes.interleave<kMostWords>(at + offset, place)
                : lanes.interleave<4>(at + offset, place);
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
