// A tile of 16-bit values in shared memory, as the tensor cores read it.
#pragma once

#include "cuda/tile/elements.cuh"

namespace tilewright::cuda {

// For rows that cp.async cannot read.
TW_OUT_OF_LINE void copy_slowly(uint4& to, Address from, int64_t stride, int count) {
  TW_ROLLED
  for (int i = 0; i < 8; ++i) {
    reinterpret_cast<std::uint16_t*>(&to)[i] = i < count ? at<std::uint16_t>(from + i * stride) : 0;
  }
}

// Rows are cut into chunks of 16 bytes, which are swizzled so that eight rows of one column of
// chunks lie in different banks.
template <int Rows, int Columns>
class SharedTile {
 public:
  // Starts to fill the tile. row_at(number) gives a row's address, or zero for a row of zeros.
  template <int Threads, class RowAt>
  TW_DEVICE void load(const gpu::Operand& operand, int columns, RowAt row_at) {
    const auto chunk = static_cast<int>(threadIdx.x % kChunks);
    const int left = columns - 8 * chunk;
    const int count = left < 0 ? 0 : left < 8 ? left : 8;
    TW_ROLLED
    for (auto row = static_cast<int>(threadIdx.x / kChunks); row < Rows; row += Threads / kChunks) {
      const Address start = row_at(row);
      const int own = start != 0 ? count : 0;
      const Address from = start + 8 * chunk * operand.column_stride;
      if (operand.is_aligned != 0) {
        copy_async(&chunk_at(row, chunk), &at<uint4>(own > 0 ? from : operand.data), 2 * own);
      } else {
        copy_slowly(chunk_at(row, chunk), from, operand.column_stride, own);
      }
    }
  }

  // The 16×16 square at (row, column) as the left factor.
  TW_DEVICE void read_left(uint32_t (&to)[4], int row, int column) {
    load_matrices<false>(to, &chunk_at(row + lane_number() % 16, column / 8 + lane_number() / 16));
  }

  // Its transpose as two right factors, one for each eight rows.
  TW_DEVICE void read_right_transposed(uint32_t (&to)[4], int row, int column) {
    const int lane = lane_number();
    load_matrices<false>(to, &chunk_at(row + lane % 8 + lane / 16 * 8, column / 8 + lane / 8 % 2));
  }

  // The square as two right factors, one for each eight columns.
  TW_DEVICE void read_right(uint32_t (&to)[4], int row, int column) {
    load_matrices<true>(to, &chunk_at(row + lane_number() % 16, column / 8 + lane_number() / 16));
  }

 private:
  static constexpr int kChunks = Columns / 8;
  static_assert(kChunks % 8 == 0);

  TW_DEVICE uint4& chunk_at(int row, int chunk) { return chunks_[row][chunk ^ (row & 7)]; }

  uint4 chunks_[Rows][kChunks];
};

}  // namespace tilewright::cuda
