// Reads and writes quantised blocks.
#pragma once

#include "core/blocks.hpp"
#include "cpu/simd/simd.hpp"

TW_TARGET_BEGIN

// The kLanes values that start at `at` within a block.
TW_INLINE F32 load_within(const Q8Block& block, int64_t at) {
  const F32 scale = from_float16(U16{} + read_as<std::uint16_t>(&block.scale));
  return convert<F32>(sign_extend(load_bits<U8>(&block.codes[at]))) * scale;
}

TW_INLINE F32 load_within(const Q4Block& block, int64_t at) {
  const F32 scale = from_float16(U16{} + read_as<std::uint16_t>(&block.scale));
  const U32 pairs = zero_extend(load_bits<U8>(&block.codes[at & 15]));
  const U32 codes = pairs >> (U32{} + static_cast<std::uint32_t>((at & 16) >> 2)) & 15U;
  return convert<F32>(bit_cast<I32>(codes) - 8) * scale;
}

// The element of a dense row that holds value number `column`.
template <class T>
TW_INLINE const T* element_at(const T* row, int64_t column) {
  return row + (kIsBlock<T> ? std::size_t(column) / kBlockValues : column);
}

// The kLanes values from column + at. `at` is a constant, and `column` a multiple of a larger power
// of two, so that the vectors of one block share its address and its scale.
template <class T>
TW_INLINE F32 load_values(const T* row, int64_t column, int at) {
  if constexpr (kIsBlock<T>) {
    return load_within(element_at(row, column)[at / kBlockValues],
                       (column & (kBlockValues - 1)) | at % kBlockValues);
  } else {
    return load(row + column + at);
  }
}

// Both take `count` values, in blocks that are `block_stride` bytes apart.
void load_blocks(const std::byte* blocks, int64_t block_stride, DType dtype, int64_t count,
                 float* values);
void store_blocks(const float* values, int64_t count, std::byte* blocks, int64_t block_stride,
                  DType dtype);

TW_TARGET_END
