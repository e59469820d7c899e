#include "cpu/formats/blocks.hpp"

#include "cpu/formats/formats.hpp"
#include "cpu/formats/panel.hpp"

TW_TARGET_BEGIN
namespace {

template <DType Type>
void decode_one_by_one(const Matrix row, int64_t blocks, float* values) {
  constexpr int kValues = values_in(Type);
  for (int64_t index = 0; index < blocks; ++index, values += kValues) {
    F32 parts[kValues / kLanes];
    TW_UNROLL
    for (int at = 0; at < kValues; at += kLanes) {
      parts[at / kLanes] = BlockFormat<Type>::load(row.data + index * row.column_stride, at);
    }
    TW_UNROLL
    for (int at = 0; at < kValues; at += kLanes) store(values + at, parts[at / kLanes]);
  }
}

// The kLanes values from `first` on, of each lane's block.
template <DType Type>
TW_INLINE void decode_square(BlockLanes block, int first, F32 (&square)[kLanes]) {
  using Format = BlockFormat<Type>;
  constexpr Codes kCodes = Format::kCodes;
  const int group = first / kCodes.group;
  const F32 scale = Format::scale(block, group);
  TW_UNROLL
  for (int at = 0; at < kLanes; ++at) {
    const U32 codes = Format::codes(block, group, first % kCodes.group / 4 + at / 4);
    const F32 code = convert<F32>(bit_cast<I32>(codes << (24 - at % 4 * 8)) >> 24);
    if constexpr (kCodes.has_minimum) {
      square[at] = scale * code - Format::minimum(block, group);
    } else {
      square[at] = scale * (code - static_cast<float>(kCodes.middle));
    }
  }
  transpose(square);
}

// Neighbouring blocks take the places of a panel's columns.
template <DType Type>
void decode_side_by_side(const Matrix row, int64_t blocks, float* values) {
  constexpr int kValues = values_in(Type);
  alignas(kCacheLine) std::byte panel[size_of(Type) * kPanelColumns];
  for (int64_t first = 0; first < blocks; first += kLanes) {
    const int vector = static_cast<int>(first % kPanelColumns / kLanes);
    if (vector == 0) {
      const Plane some{row.data + first * row.column_stride, row.column_stride, 0};
      interleave_blocks<Type>(some, blocks - first, 1, panel, [] {});
    }
    for (int at = 0; at < kValues; at += kLanes) {
      F32 square[kLanes];
      decode_square<Type>({panel, vector}, at, square);
      TW_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        if (first + lane < blocks) store(values + (first + lane) * kValues + at, square[lane]);
      }
    }
  }
}

}  // namespace

void load_blocks(const Matrix& row, int64_t count, float* values) {
  visit_format(row.dtype, [&]<DType Type>() {
    if constexpr (kLoadsInPlace<Type>) {
      decode_one_by_one<Type>(row, count / values_in(Type), values);
    } else {
      decode_side_by_side<Type>(row, count / values_in(Type), values);
    }
  });
}

void store_blocks(const float* values, int64_t count, const Matrix& row) {
  visit_format(row.dtype, [=]<DType Type>() {
    for (int64_t index = 0; index < count / values_in(Type); ++index) {
      BlockFormat<Type>::encode(values + index * values_in(Type),
                                row.data + index * row.column_stride);
    }
  });
}

TW_TARGET_END
