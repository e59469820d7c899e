#include "core/convert.hpp"

#include "cpu/simd/store_two.hpp"
#include "cpu/tile/transfer.hpp"

TW_TARGET_BEGIN
namespace {

bool is_narrow_float(DType dtype) { return dtype == DType::f32 || is_half(dtype); }

template <class From, class To>
void convert_floats(const From* from, To* to, int64_t count, Stores stores) {
  int64_t at = 0;
  // Results are stored a whole vector at a time.
  constexpr int kStep = kVectorBytes / sizeof(To);
  const auto result_at = [from](int64_t first) TW_INLINE_LAMBDA {
    if constexpr (kStep == kLanes) {
      return load(from + first);
    } else {
      return encode_two<To>(load(from + first), load(from + first + kLanes));
    }
  };
  if (can_stream(stores, to)) {
    for (; at + kStep <= count; at += kStep) {
      prefetch(from + at, kPrefetchDistance);
      stream_bits(to + at, result_at(at));
    }
  }
  TW_PRAGMA(GCC unroll 2)
  for (; at + kStep <= count; at += kStep) store_bits(to + at, result_at(at));
  for (; at + kLanes <= count; at += kLanes) store(to + at, load(from + at));
  if (at < count) store_first(to + at, load_first(from + at, count - at), count - at);
}

// For all but the 16-bit floats. The compiler vectorises these loops.
void convert_plain(const std::byte* from, DType from_dtype, std::byte* to, DType to_dtype,
                   int64_t count) {
  visit_dtype(from_dtype, [=]<class From>() {
    visit_dtype(to_dtype, [=]<class To>() {
      if constexpr (!kIsHalf<From> && !kIsHalf<To> && !std::is_same_v<From, To>) {
        const auto* __restrict source = reinterpret_cast<const From*>(from);
        auto* __restrict target = reinterpret_cast<To*>(to);
        for (int64_t at = 0; at < count; ++at) target[at] = convert_element<To>(source[at]);
      }
    });
  });
}

void convert_for_half(const std::byte* from, DType dtype, float* to, int64_t count) {
  if (size_of(dtype) < 4) {
    return convert_plain(from, dtype, reinterpret_cast<std::byte*>(to), DType::f32, count);
  }
  const auto run = [=]<class From>(const From* __restrict source) {
    for (int64_t at = 0; at < count; ++at) to[at] = round_to_odd(source[at]);
  };
  if (dtype == DType::f64) return run(reinterpret_cast<const double*>(from));
  if (dtype == DType::i64) return run(reinterpret_cast<const int64_t*>(from));
  run(reinterpret_cast<const std::int32_t*>(from));
}

}  // namespace

void convert_run(const std::byte* from, DType from_dtype, std::byte* to, DType to_dtype,
                 int64_t count, Stores stores) {
  if (from_dtype == to_dtype) return copy_bytes(from, to, count * size_of(to_dtype), stores);
  if (is_narrow_float(from_dtype) && is_narrow_float(to_dtype)) {
    return visit_narrow_float(from_dtype, [=]<class From>() {
      visit_narrow_float(to_dtype, [=]<class To>() {
        convert_floats(reinterpret_cast<const From*>(from), reinterpret_cast<To*>(to), count,
                       stores);
      });
    });
  }
  if (!is_half(from_dtype) && !is_half(to_dtype) && stores == Stores::cached) {
    return convert_plain(from, from_dtype, to, to_dtype, count);
  }
  // The rest take two steps, through a buffer that stays in the L1 cache.
  constexpr int64_t kStep = 256;
  alignas(kCacheLine) std::byte buffer[kStep * 8];
  const DType middle = is_half(from_dtype) || is_half(to_dtype) ? DType::f32 : to_dtype;
  for (int64_t at = 0; at < count; at += kStep) {
    const int64_t some = std::min(kStep, count - at);
    const std::byte* source = from + at * size_of(from_dtype);
    prefetch_bytes(source, kPrefetchDistance, some * size_of(from_dtype));
    if (is_half(to_dtype)) {
      convert_for_half(source, from_dtype, reinterpret_cast<float*>(buffer), some);
    } else {
      convert_run(source, from_dtype, buffer, middle, some, Stores::cached);
    }
    convert_run(buffer, middle, to + at * size_of(to_dtype), to_dtype, some, stores);
  }
}

void transfer_tile(Plane from, DType from_dtype, Plane to, DType to_dtype, Extent extent,
                   Stores stores, std::byte* spare) {
  const int64_t from_size = size_of(from_dtype);
  const int64_t to_size = size_of(to_dtype);
  stores = stores_for_tile(stores, to, extent, to_size);
  const auto has_long_runs = [&](const Plane& plane, int64_t size) {
    return is_dense(plane, extent, size) || (plane.column_stride == size && extent.columns >= 64);
  };
  // Scattered stores are cheap only into the cache, so a tile bound for memory is assembled first.
  const bool goes_straight = from.column_stride == from_size || stores == Stores::cached;
  if (from_dtype == to_dtype && goes_straight) return move_tile(from, to, extent, to_size, stores);

  if (!has_long_runs(from, from_size)) {
    const Plane gathered = dense_plane(spare, extent, from_size);
    move_tile(from, gathered, extent, from_size, Stores::cached);
    from = gathered;
    if (from_dtype == to_dtype) return move_tile(from, to, extent, to_size, stores);
  }
  if (!has_long_runs(to, to_size)) {
    const Plane converted = dense_plane(spare + spare_bytes(extent) / 2, extent, to_size);
    transfer_tile(from, from_dtype, converted, to_dtype, extent, Stores::cached, nullptr);
    return move_tile(converted, to, extent, to_size, stores);
  }
  if (is_dense(from, extent, from_size) && is_dense(to, extent, to_size))
    extent = {1, extent.count()};
  for (int64_t row = 0; row < extent.rows; ++row) {
    convert_run(from.data + row * from.row_stride, from_dtype, to.data + row * to.row_stride,
                to_dtype, extent.columns, stores);
  }
}

TW_TARGET_END
