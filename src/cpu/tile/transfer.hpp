// Moves and converts tiles between any dtypes and layouts. The two sides must not overlap.
#pragma once

#include <algorithm>

#include "cpu/simd/simd.hpp"
#include "cpu/tiling.hpp"

TW_TARGET_BEGIN

// A worker that streamed must call finish_streaming() before it is done.
enum class Stores : bool { cached, streaming };

// How far ahead of a sequential read to prefetch.
inline constexpr int64_t kPrefetchDistance = 4096;

// Streaming needs an address that is a multiple of 16.
TW_INLINE bool can_stream(Stores stores, const void* address) {
  return stores == Stores::streaming && reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

// For kernels that store row by row, in whole pieces. The ragged end of a row cannot be streamed,
// and a cache line that gets both kinds of store is very slow.
inline Stores stores_for_rows(Stores stores, int64_t row_bytes, int64_t piece = kVectorBytes) {
  return row_bytes % piece != 0 && row_bytes < 16384 ? Stores::cached : stores;
}

inline Plane dense_plane(std::byte* data, Extent extent, int64_t element_size) {
  return {data, extent.columns * element_size, element_size};
}

// Whether the plane is one run of memory.
inline bool is_dense(const Plane& plane, Extent extent, int64_t element_size) {
  return plane.column_stride == element_size &&
         (extent.rows == 1 || plane.row_stride == extent.columns * element_size);
}

// Meanwhile prefetches as many bytes from `next`, or by default those further on in `from`.
void copy_bytes(const std::byte* from, std::byte* to, int64_t bytes, Stores stores,
                const std::byte* next = nullptr);

// Copies elements of 1, 2, 4 or 8 bytes as they are.
void move_tile(Plane from, Plane to, Extent extent, int64_t element_size, Stores stores);

// Converts a dense run.
void convert_run(const std::byte* from, DType from_dtype, std::byte* to, DType to_dtype,
                 int64_t count, Stores stores);

// The bytes that transfer_tile may need for itself.
inline int64_t spare_bytes(Extent extent) { return 2 * round_up(8 * extent.count(), kCacheLine); }

void transfer_tile(Plane from, DType from_dtype, Plane to, DType to_dtype, Extent extent,
                   Stores stores, std::byte* spare);

TW_TARGET_END
