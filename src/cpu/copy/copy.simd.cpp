#include "core/workspace.hpp"
#include "cpu/tile/transfer.hpp"
#include "ops/backend.hpp"
#include "ops/elementwise/problem.hpp"

TW_TARGET_BEGIN

void copy_blocks(const CopyProblem& problem, Context& context);

namespace {

constexpr int64_t kTileElements = 16384;

Stores stores_for_copy(const Tiling& tiling, DType from, DType to) {
  if (!tiling.should_stream()) return Stores::cached;
  // Rows of under 64 elements, and strided ones, are assembled into a tile before they are stored.
  const int64_t columns = tiling.largest().columns;
  const bool goes_by_rows =
      tiling.column_stride(1) == size_of(from) && (from == to || columns >= 64);
  if (!goes_by_rows) return Stores::streaming;
  return stores_for_rows(Stores::streaming, columns * size_of(to), from == to ? 16 : kVectorBytes);
}

void run(const CopyProblem& problem, Context& context) {
  const TensorView& from = problem.source;
  const TensorView& to = problem.destination;
  if (is_quantized(from.dtype) || is_quantized(to.dtype)) return copy_blocks(problem, context);
  const std::array views{&to, &from};
  // A transposed tile reads and writes runs of 512 bytes, and fits in the L2 cache.
  const int64_t side =
      std::min<int64_t>(512 / std::max(size_of(from.dtype), size_of(to.dtype)), 256);
  const Tiling tiling(to.sizes, views, kTileElements, side);
  const Stores stores = stores_for_copy(tiling, from.dtype, to.dtype);
  const int workers =
      tiling.workers(context, tiling.column_stride(1) == size_of(from.dtype) ? 0 : 0.1);
  const int64_t spare = spare_bytes(tiling.largest());
  const Scratch scratch(context, workers * spare);
  tiling.share(context, workers, [&](Range tiles, int worker) {
    tiling.walk(tiles, [&](const Plane* planes, Extent extent) {
      transfer_tile(planes[1], from.dtype, planes[0], to.dtype, extent, stores,
                    scratch.data() + worker * spare);
    });
    if (stores == Stores::streaming) finish_streaming();
  });
}

}  // namespace

void add_copy_kernels(Backend& backend) { backend.copy.add({"tiles." TW_TARGET_NAME, run}); }

TW_TARGET_END
