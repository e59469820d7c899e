#include <cstring>

#include "cuda/queue.cuh"
#include "cuda/tile/walk.cuh"
#include "gpu/plans.hpp"

namespace tilewright::cuda {
namespace {

// Bytes that travel as a kernel's argument, which a graph copies when it is captured.
struct Parcel {
  Address to;
  int64_t size;
  std::uint8_t bytes[2048];
};

__global__ void unpack_kernel(const __grid_constant__ Parcel parcel) {
  for_each_item(parcel.size, [&](int64_t i) { at<std::uint8_t>(parcel.to + i) = parcel.bytes[i]; });
}

const char* refuse_prefill(const AttentionProblem& problem) {
  if (const char* reason = gpu::refuse_attention(problem)) return reason;
  const DType dtype = problem.q.dtype;
  if (!is_half(dtype) || problem.k.dtype != dtype || problem.v.dtype != dtype) {
    return "q, k and v must all be float16, or all bfloat16";
  }
  return std::max(problem.d, problem.dv) <= 256 ? nullptr : "head sizes must be at most 256";
}

}  // namespace

Queue::Queue(Device on, Context& in)
    : gpu::Queue(on, in),
      current_(on.index),
      card_(card(on.index)),
      stream_(static_cast<cudaStream_t>(in.stream())) {
  if (!is_outermost() || card_.fault->kind == gpu::Fault::Kind::none) return;
  // Work that is still running could report the same fault again.
  if (!is_captured(stream_)) check(cudaStreamSynchronize(stream_));
  gpu::raise_fault(*card_.fault);
}

Queue::~Queue() {
  for (void* memory : scratch_) cudaFreeAsync(memory, stream_);
}

void* Queue::scratch(int64_t bytes) {
  void* memory = nullptr;
  scratch_.reserve(scratch_.size() + 1);
  check(cudaMallocFromPoolAsync(&memory, bytes, card_.pool, stream_));
  return scratch_.emplace_back(memory);
}

void* Queue::constants(const void* data, int64_t bytes) {
  void* memory = scratch(bytes);
  Parcel parcel{};
  for (int64_t done = 0; done < bytes; done += parcel.size) {
    parcel.to = reinterpret_cast<Address>(memory) + done;
    parcel.size = std::min<int64_t>(bytes - done, sizeof(parcel.bytes));
    std::memcpy(parcel.bytes, static_cast<const std::byte*>(data) + done, parcel.size);
    start(unpack_kernel, {1, kWarp}, parcel);
  }
  return memory;
}

}  // namespace tilewright::cuda

const tilewright::Backend& tilewright::cuda_backend() {
  static const Backend backend = [] {
    Backend gathered;
    gathered.runtime = &cuda::runtime();
    gathered.attention.add({"prefill.cuda", gpu::run_on<cuda::Queue, gpu::run_prefill>,
                            cuda::refuse_prefill, gpu::has_many_queries});
    gpu::add_shared_kernels<cuda::Queue>(gathered, "cuda");
    return gathered;
  }();
  return backend;
}
