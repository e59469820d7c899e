#include "cuda/queue.cuh"
#include "cuda/tile/walk.cuh"
#include "tilewright/indexing.hpp"

namespace tilewright::cuda {
namespace {

using gpu::LossJob;

constexpr int kThreads = 256;

struct Sums {
  double loss;
  double weight;
};

TW_DEVICE double read(const LossJob& job, Address address) {
  const int dtype = job.scores.dtype;
  return static_cast<DType>(dtype) == DType::f64 ? at<double>(address)
                                                 : load_float(address, 0, 0, dtype);
}

TW_DEVICE void write(const LossJob& job, Address address, double value) {
  const auto dtype = static_cast<DType>(job.scores.dtype);
  store_bits(address, size_of(dtype), narrow(to_bits<uint64_t>(value), DType::f64, dtype));
}

// Calls visit(score, loss, weight) on each sample. An ignored one has no score.
template <class Visitor>
TW_DEVICE void for_each_sample(const LossJob& job, Visitor visit) {
  for_each_item(job.walk.count, [&](int64_t number) {
    const AnyCoordinates sample(job.walk, number);
    const int64_t target = load_index(sample.of(job.target), job.target.dtype);
    const bool is_class = target >= 0 && target < job.classes;
    if (target == job.ignored || !is_class) {
      if (target != job.ignored) report(job.fault, gpu::Fault::Kind::index, target, job.classes);
      return visit(0, sample.of(job.losses), 0);
    }
    visit(sample.of(job.scores) + target * job.class_stride, sample.of(job.losses),
          job.weights != 0 ? read(job, job.weights + target * job.weight_stride) : 1);
  });
}

// Thread 0 gets the block's total.
TW_DEVICE Sums sum_block(Sums own) {
  auto* all = reinterpret_cast<Sums*>(shared_memory());
  all[threadIdx.x] = own;
  for (uint32_t half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x >= half) continue;
    own = {own.loss + all[threadIdx.x + half].loss, own.weight + all[threadIdx.x + half].weight};
    all[threadIdx.x] = own;
  }
  return own;
}

__global__ void loss_kernel(const __grid_constant__ LossJob job) {
  const auto reduction = static_cast<LossReduction>(job.reduction);
  Sums* by_block = &at<Sums>(job.sums);
  if (job.pass == LossJob::Pass::gradient) {
    const double divisor = reduction == LossReduction::mean ? by_block[0].weight : 1;
    return for_each_sample(job, [&](Address score, Address loss, double weight) {
      if (score != 0) write(job, score, -weight * read(job, loss) / divisor);
    });
  }
  Sums sums{};
  if (job.pass == LossJob::Pass::total) {
    if (static_cast<int>(threadIdx.x) < job.blocks) sums = by_block[threadIdx.x];
  } else {
    for_each_sample(job, [&](Address score, Address loss, double weight) {
      const double value = score == 0 || job.is_backward != 0 ? 0 : -weight * read(job, score);
      if (reduction == LossReduction::none) write(job, loss, value);
      sums = {sums.loss + value, sums.weight + weight};
    });
  }
  sums = sum_block(sums);
  if (threadIdx.x != 0) return;
  by_block[blockIdx.x] = sums;
  if (job.pass == LossJob::Pass::total && job.is_backward == 0) {
    write(job, job.losses.data,
          reduction == LossReduction::mean ? sums.loss / sums.weight : sums.loss);
  }
}

}  // namespace

void Queue::launch(const LossJob& job) {
  static_assert(LossJob::kMostBlocks <= kThreads);
  start(loss_kernel,
        {job.pass == LossJob::Pass::total ? 1 : job.blocks, kThreads, kThreads * sizeof(Sums)},
        job);
}

}  // namespace tilewright::cuda
