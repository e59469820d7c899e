// The passes of gpu::TotalsJob.

#include <limits>

#include "cuda/indexing/updates.cuh"
#include "cuda/queue.cuh"

namespace tilewright::cuda {
namespace {

using gpu::TotalsJob;

// The integer of T's size, as the atomics spell it.
template <class T>
using Key = std::conditional_t<sizeof(T) == sizeof(int), int, long long>;

// Unless it is told, the compiler adds a loop of compare-and-swap in case it is shared memory.
template <class T>
TW_DEVICE T* in_global_memory(Address address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// From a float's bits to an integer of the same order, and back.
template <class Whole>
TW_DEVICE Whole flip_negative(Whole bits) {
  return bits < 0 ? bits ^ std::numeric_limits<Whole>::max() : bits;
}

template <class T>
TW_DEVICE Key<T> total_of(const TotalsJob& job, T value) {
  using Limits = std::numeric_limits<Key<T>>;
  if (job.has_keys == 0) return to_bits<Key<T>>(value);
  if (value == value) return flip_negative(to_bits<Key<T>>(value));
  return static_cast<Reduce>(job.reduce) == Reduce::amax ? Limits::max() : Limits::min();
}

template <class T>
TW_DEVICE void join(const TotalsJob& job, T value, Address total) {
  // Unsigned sums wrap.
  using Addend = std::conditional_t<std::is_integral_v<T>, std::make_unsigned_t<Key<T>>, T>;
  const auto reduce = static_cast<Reduce>(job.reduce);
  if (reduce == Reduce::amin) {
    atomicMin(in_global_memory<Key<T>>(total), total_of(job, value));
  } else if (reduce == Reduce::amax) {
    atomicMax(in_global_memory<Key<T>>(total), total_of(job, value));
  } else {
    atomicAdd(in_global_memory<Addend>(total), static_cast<Addend>(value));
  }
}

// Where one update goes, and its value.
struct Target {
  Address element, total, count, value;
};

template <class T>
TW_DEVICE void take_pass(const TotalsJob& job, Target to) {
  const auto dtype = static_cast<DType>(job.table.dtype);
  const auto reduce = static_cast<Reduce>(job.reduce);
  const int64_t size = size_of(dtype);
  if (job.pass == TotalsJob::Pass::open) {
    at<Key<T>>(to.total) = total_of(job, from_bits<T>(widen(load_bits(to.element, size), dtype)));
    if (reduce == Reduce::mean) at<uint32_t>(to.count) = 1;
  } else if (job.pass == TotalsJob::Pass::join) {
    const uint64_t bits = job.values.data == 0 ? job.constant : load_bits(to.value, size);
    if (reduce == Reduce::none) return store_bits(to.element, size, bits);
    join(job, from_bits<T>(widen(bits, dtype)), to.total);
  } else if (job.pass == TotalsJob::Pass::count) {
    atomicAdd(in_global_memory<uint32_t>(to.count), 1U);
  } else {
    const Key<T> bits = at<Key<T>>(to.total);
    T total = from_bits<T>(job.has_keys != 0 ? flip_negative(bits) : bits);
    if (reduce == Reduce::mean) total = mean_of(total, at<uint32_t>(to.count), dtype);
    store_bits(to.element, size, element_of(total, dtype));
  }
}

template <class At>
__global__ void totals_kernel(const __grid_constant__ TotalsJob job) {
  const DType type = compute_type(static_cast<DType>(job.table.dtype));
  for_each_item(job.walk.count, [&](int64_t number) {
    const At item(job.walk, number);
    const int64_t entry = load_index(item.of(job.index), job.index.dtype);
    if (!is_within(entry, job.bound, job.fault)) return;
    const Target target{item.of(job.table) + entry * job.table_stride,
                        item.of(job.totals) + entry * job.totals_stride,
                        item.of(job.counts) + entry * job.counts_stride, item.of(job.values)};
    if (type == DType::f32) take_pass<float>(job, target);
    if (type == DType::f64) take_pass<double>(job, target);
    if (type == DType::i32) take_pass<std::int32_t>(job, target);
    if (type == DType::i64) take_pass<int64_t>(job, target);
  });
}

}  // namespace

void Queue::launch(const TotalsJob& job) {
  visit_coordinates(job.walk,
                    [&]<class At>() { start(totals_kernel<At>, grid_for(job.walk.count), job); });
}

}  // namespace tilewright::cuda
