#include "cuda/queue.cuh"
#include "cuda/tile/blocks.cuh"
#include "cuda/tile/walk.cuh"

namespace tilewright::cuda {
namespace {

using gpu::ContiguousJob;
using gpu::TransposeJob;

__global__ void copy_bytes_kernel(const __grid_constant__ ContiguousJob job) {
  const int64_t whole = job.count / 16;
  for_each_item(whole, [&](int64_t i) { store_16(job.to + 16 * i, load_16(job.from + 16 * i)); });
  for_each_item(job.count % 16, [&](int64_t i) {
    at<std::uint8_t>(job.to + 16 * whole + i) = at<std::uint8_t>(job.from + 16 * whole + i);
  });
}

template <class From, class To>
__global__ void convert_kernel(const __grid_constant__ ContiguousJob job) {
  const int64_t whole = job.count / 8;
  for_each_item(whole, [&](int64_t i) {
    Eight<To>::of(Eight<From>::load(job.from + i * sizeof(Eight<From>)))
        .store(job.to + i * sizeof(Eight<To>));
  });
  for_each_item(job.count % 8, [&](int64_t i) {
    i += 8 * whole;
    store_float(job.to + i * sizeof(To), job.to_dtype,
                load_float(job.from + i * sizeof(From), 0, 0, job.from_dtype));
  });
}

constexpr int kSide = TransposeJob::kSide;
constexpr int kTransposeWarps = 8;

// One more element in a row spreads a column over the banks.
template <class T>
using Square = std::conditional_t<sizeof(T) == 8, T, uint32_t>[kSide][kSide + 1];

template <class T, class At>
__global__ void transpose_kernel(const __grid_constant__ TransposeJob job) {
  auto& square = *reinterpret_cast<Square<T>*>(shared_memory());
  const int lane = lane_number();
  const auto move_tile = [&](int64_t item) {
    const At tile(job.walk, item);
    const int64_t columns = job.columns - tile[0] * kSide;
    const int64_t rows = job.rows - tile[1] * kSide;
    const Address from = tile.of(job.from, kSide, 2) + lane * job.from.strides[1];
    const Address to = tile.of(job.to, kSide, 2) + lane * job.to.strides[0];
    TW_UNROLL
    for (int i = 0; i < kSide; i += kTransposeWarps) {
      const int column = i + warp_number();
      if (column < columns && lane < rows)
        square[lane][column] = at<T>(from + column * job.from.strides[0]);
    }
    __syncthreads();
    TW_UNROLL
    for (int i = 0; i < kSide; i += kTransposeWarps) {
      const int row = i + warp_number();
      if (row < rows && lane < columns)
        at<T>(to + row * job.to.strides[1]) = static_cast<T>(square[row][lane]);
    }
    __syncthreads();
  };
  for_each_item(job.walk.count, move_tile, blockDim.x);
}

template <class At>
__global__ void blocks_kernel(const __grid_constant__ gpu::BlocksJob job) {
  const auto convert = [&](int64_t item) {
    const At block(job.walk, item);
    convert_run({block.of(job.from), job.from_stride, job.from.dtype},
                {block.of(job.to), job.to_stride, job.to.dtype}, kBlockValues);
  };
  for_each_item(job.walk.count, convert, kWarp);
}

}  // namespace

void Queue::launch(const ContiguousJob& job) {
  if (job.from_dtype == job.to_dtype)
    return start(copy_bytes_kernel, grid_for(job.count / 16), job);
  visit_narrow_float(static_cast<DType>(job.from_dtype), [&]<class From>() {
    visit_narrow_float(static_cast<DType>(job.to_dtype), [&]<class To>() {
      if constexpr (!std::is_same_v<From, To>)
        start(convert_kernel<From, To>, grid_for(job.count / 8), job);
    });
  });
}

void Queue::launch(const TransposeJob& job) {
  constexpr int kThreads = kTransposeWarps * kWarp;
  Grid grid = grid_for(job.walk.count * kThreads, kThreads);
  visit_size(size_of(static_cast<DType>(job.to.dtype)), [&]<class T>() {
    grid.shared_bytes = sizeof(Square<T>);
    visit_coordinates(job.walk, [&]<class At>() { start(transpose_kernel<T, At>, grid, job); });
  });
}

void Queue::launch(const gpu::BlocksJob& job) {
  visit_coordinates(job.walk, [&]<class At>() {
    start(blocks_kernel<At>, grid_for(job.walk.count * kWarp), job);
  });
}

}  // namespace tilewright::cuda
