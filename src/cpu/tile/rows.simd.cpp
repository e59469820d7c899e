#include "cpu/tile/rows.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/formats/blocks.hpp"
#include "cpu/simd/shuffle.hpp"

TW_TARGET_BEGIN
namespace {

// Hardware prefetchers lose track of short rows that lie far apart.
TW_INLINE void prefetch_later_row(const Rows& rows, int64_t row, int64_t bytes) {
  constexpr int64_t kRowsAhead = 8;
  if (row + kRowsAhead >= rows.count) return;
  prefetch_bytes(rows.base, rows.offsets[row + kRowsAhead], bytes);
}

template <class T>
void load_dense(const Rows rows, float* tile, int64_t stride) {
  const int64_t whole = round_down(rows.columns, kLanes);
  for (int64_t row = 0; row < rows.count; ++row, tile += stride) {
    prefetch_later_row(rows, row, rows.columns * int64_t{sizeof(T)});
    const auto* source = reinterpret_cast<const T*>(rows.base + rows.offsets[row]);
    for (int64_t at = 0; at < whole; at += kLanes) store(tile + at, load(source + at));
    if (whole < rows.columns) store(tile + whole, load_first(source + whole, rows.columns - whole));
  }
}

// For at most kLanes rows that are neighbours in memory, as in a transposed tensor.
template <class T>
void load_by_columns(const Rows rows, float* tile, int64_t stride) {
  for (int64_t first = 0; first < rows.columns; first += kLanes) {
    F32 square[kLanes];
    TW_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      square[i] = F32{};
      if (first + i >= rows.columns) continue;
      const std::byte* column = rows.base + rows.offsets[0] + (first + i) * rows.column_stride;
      square[i] = load(reinterpret_cast<const T*>(column));
    }
    transpose(square);
    TW_UNROLL
    for (int i = 0; i < kLanes; ++i) store(tile + i * stride + first, square[i]);
  }
}

template <class T>
void load_scattered(const Rows rows, float* tile, int64_t stride) {
  for (int64_t row = 0; row < rows.count; ++row, tile += stride) {
    const std::byte* source = rows.base + rows.offsets[row];
    // Gathering the whole row first lets its small stores retire before the vector loads.
    auto* gathered = reinterpret_cast<std::byte*>(tile);
    for (int64_t at = 0; at < rows.columns; ++at) {
      write_as(gathered + at * sizeof(T), read_as<T>(source + at * rows.column_stride));
    }
    // Widen in place, from the end.
    for (int64_t at = round_down(rows.columns - 1, kLanes); at >= 0; at -= kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, rows.columns - at);
      store(tile + at, load_first(reinterpret_cast<const T*>(gathered) + at, count));
    }
  }
}

template <class T>
void load_typed(const Rows& rows, float* tile, int64_t stride) {
  if (rows.is_dense()) return load_dense<T>(rows, tile, stride);
  for (int64_t first = 0; first < rows.count; first += kLanes) {
    Rows some = rows;
    some.offsets += first;
    some.count = std::min<int64_t>(kLanes, rows.count - first);
    bool neighbours = some.count == kLanes;
    for (int64_t i = 1; i < some.count; ++i) {
      neighbours &= some.offsets[i] - some.offsets[i - 1] == int64_t{sizeof(T)};
    }
    (neighbours ? load_by_columns<T> : load_scattered<T>)(some, tile + first * stride, stride);
  }
}

void load_float64(const Rows& rows, float* tile, int64_t stride) {
  for (int64_t row = 0; row < rows.count; ++row, tile += stride) {
    store(tile + round_down(rows.columns - 1, kLanes), F32{});
    for (int64_t at = 0; at < rows.columns; ++at) {
      const auto value = read_as<double>(rows.base + rows.offsets[row] + at * rows.column_stride);
      const auto narrow = static_cast<float>(value);
      tile[at] = rows.saturates && std::isfinite(value)
                     ? std::clamp(narrow, kLowestFloat, -kLowestFloat)
                     : narrow;
    }
  }
}

void load_quantized(const Rows& rows, float* tile, int64_t stride) {
  for (int64_t row = 0; row < rows.count; ++row) {
    prefetch_later_row(rows, row, rows.columns / values_in(rows.dtype) * size_of(rows.dtype));
    auto* blocks = const_cast<std::byte*>(rows.base + rows.offsets[row]);
    load_blocks({{blocks, 0, rows.column_stride}, rows.dtype}, rows.columns, tile + row * stride);
  }
}

void copy_elements(const Matrix& from, const Matrix& to, int64_t count) {
  const int64_t size = size_of(to.dtype);
  const int64_t run = from.column_stride == size && to.column_stride == size ? count : 1;
  for (int64_t at = 0; at < count; at += run) {
    std::memcpy(to.data + at * to.column_stride, from.data + at * from.column_stride, run * size);
  }
}

}  // namespace

void load_rows(const Rows& rows, float* tile, int64_t stride) {
  if (is_quantized(rows.dtype)) return load_quantized(rows, tile, stride);
  if (rows.dtype == DType::f64) return load_float64(rows, tile, stride);
  if (rows.dtype == DType::boolean) return load_typed<Bool>(rows, tile, stride);
  visit_narrow_float(rows.dtype, [&]<class T>() { load_typed<T>(rows, tile, stride); });
}

void load_bf16_pairs(const Rows& rows, float* tile, int64_t stride) {
  const int64_t bytes = 2 * rows.columns;
  const int64_t whole = round_down(bytes, kVectorBytes);
  for (int64_t row = 0; row < rows.count; ++row) {
    const std::byte* source = rows.base + rows.offsets[row];
    auto* words = reinterpret_cast<std::byte*>(tile + row * stride);
    if (rows.is_dense()) {
      prefetch_later_row(rows, row, bytes);
      for (int64_t at = 0; at < whole; at += kVectorBytes) {
        store_bits(words + at, load_bits<U32>(source + at));
      }
      if (whole < bytes) {
        store_bits(words + whole, load_first_bytes<U32>(source + whole, bytes - whole));
      }
    } else {
      if (whole < bytes) store_bits(words + whole, U32{});
      for (int64_t at = 0; at < rows.columns; ++at) {
        write_as(words + 2 * at, read_as<BFloat16>(source + at * rows.column_stride));
      }
    }
  }
}

void store_row(const float* values, float factor, int64_t count, std::byte* row,
               int64_t column_stride, DType dtype) {
  visit_narrow_float(dtype, [=]<class T>() {
    int64_t at = 0;
    if (column_stride == sizeof(T)) {
      T* dense = reinterpret_cast<T*>(row);
      for (; at + kLanes <= count; at += kLanes) store(dense + at, load(values + at) * factor);
      if (at < count) store_first(dense + at, load(values + at) * factor, count - at);
      return;
    }
    for (; at < count; at += kLanes) {
      T lanes[kLanes];
      store(lanes, load(values + at) * factor);
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, count - at); ++i) {
        write_as(row + (at + i) * column_stride, lanes[i]);
      }
    }
  });
}

void load_rows(const Matrix& matrix, Extent extent, FloatRows tile,
               void (*load)(const Rows&, float*, int64_t)) {
  constexpr int64_t kListed = 256;
  int64_t offsets[kListed];
  for (int64_t first = 0; first < extent.rows; first += kListed) {
    const int64_t count = std::min(kListed, extent.rows - first);
    for (int64_t row = 0; row < count; ++row) offsets[row] = (first + row) * matrix.row_stride;
    load({matrix.data, offsets, count, extent.columns, matrix.column_stride, matrix.dtype, false},
         tile[first], tile.stride);
  }
}

void convert_row(const Matrix& from, const Matrix& to, int64_t count) {
  if (from.dtype == to.dtype) return copy_elements(from, to, count / values_in(to.dtype));
  constexpr int64_t kPiece = 4096;  // A panel's worth of the largest blocks.
  float values[kPiece];
  for (int64_t at = 0; at < count; at += kPiece) {
    const int64_t some = std::min(kPiece, count - at);
    load_rows(from.from(0, at), {1, some}, {values, 0});
    const Matrix part = to.from(0, at);
    is_quantized(to.dtype) ? store_blocks(values, some, part)
                           : store_row(values, 1, some, part.data, to.column_stride, to.dtype);
  }
}

void transpose_tile(const float* source, int64_t source_stride, int64_t rows, int64_t columns,
                    float* destination, int64_t destination_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      F32 square[kLanes];
      TW_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] = load(source + (row + i) * source_stride + column);
      transpose(square);
      TW_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        store(destination + (column + i) * destination_stride + row, square[i]);
      }
    }
  }
}

TW_TARGET_END
