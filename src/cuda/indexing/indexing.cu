// Gather and the ordered scatter. Neighbouring threads take neighbours in the values' memory.

#include "cuda/elementwise/ops.cuh"
#include "cuda/indexing/updates.cuh"
#include "cuda/queue.cuh"
#include "ops/elementwise/problem.hpp"

namespace tilewright::cuda {
namespace {

using gpu::GatherJob;
using gpu::ScatterJob;

constexpr int kEnd = -1;

TW_DEVICE void move_item(Address from, Address to, int64_t size) {
  if (size == sizeof(uint4)) {
    store_16(to, load_16(from));
  } else {
    store_bits(to, size, load_bits(from, size));
  }
}

template <class At>
__global__ void gather_kernel(const __grid_constant__ GatherJob job) {
  for_each_item(job.walk.count, [&](int64_t number) {
    const At item(job.walk, number);
    const int64_t entry = load_index(item.of(job.index), job.index.dtype);
    if (!is_within(entry, job.bound, job.fault)) return;
    move_item(item.of(job.table) + entry * job.entry_stride, item.of(job.values), job.size);
  });
}

// The updates of one line, linked by their positions.
struct Lists {
  Address links;
  int64_t stride;

  TW_DEVICE int& next(int position) const { return at<int>(links + position * stride); }
  TW_DEVICE int& first(int head) const { return at<int>(links + head * stride + sizeof(int)); }

  // A merge sort from the bottom up, which needs no stack. It sets first(head).
  TW_DEVICE void sort(int head) const {
    int& start = first(head);
    start = head;
    for (int64_t length = 1;; length *= 2) {
      int rest = start;
      int* tail = &start;
      int merges = 0;
      for (; rest != kEnd; ++merges) rest = merge_runs(rest, length, tail);
      *tail = kEnd;
      if (merges == 1) return;
    }
  }

  // Appends the two runs that begin at `left` to `tail`, in order, and returns what follows them.
  TW_DEVICE int merge_runs(int left, int64_t length, int*& tail) const {
    int right = left;
    int64_t in_left = 0;
    for (; in_left < length && right != kEnd; ++in_left) right = next(right);
    for (int64_t in_right = length; in_left > 0 || (in_right > 0 && right != kEnd);) {
      const bool takes_left = in_left > 0 && (in_right == 0 || right == kEnd || left < right);
      const int taken = takes_left ? left : right;
      if (takes_left) {
        left = next(left);
        --in_left;
      } else {
        right = next(right);
        --in_right;
      }
      *tail = taken;
      tail = &next(taken);
    }
    return right;
  }
};

// Joins a list's updates, in order, with the element at `to`. `values` is the line's start.
template <class T>
TW_DEVICE void reduce_list(const ScatterJob& job, Lists lists, int first, Address values,
                           Address to) {
  const auto dtype = static_cast<DType>(job.table.dtype);
  const auto reduce = static_cast<Reduce>(job.reduce);
  const Op op = reduce == Reduce::prod   ? Op::mul
                : reduce == Reduce::amin ? Op::minimum
                : reduce == Reduce::amax ? Op::maximum
                                         : Op::add;
  T total = from_bits<T>(widen(load_bits(to, job.size), dtype));
  int64_t count = 1;
  for (int position = first; position != kEnd; position = lists.next(position), ++count) {
    const uint64_t bits = job.values.data == 0
                              ? job.constant
                              : load_bits(values + position * job.values_stride, job.size);
    const T value = from_bits<T>(widen(bits, dtype));
    visit_op<T>(op, [&](auto function) { total = static_cast<T>(function(total, value)); });
  }
  if (reduce == Reduce::mean) total = mean_of(total, count, dtype);
  store_bits(to, job.size, element_of(total, dtype));
}

// What one item of a scatter needs. It is false if its index is out of range.
template <class At>
struct Update {
  TW_DEVICE Update(const ScatterJob& job, int64_t number)
      : item(job.walk, number),
        entry(load_index(item.of(job.index), job.index.dtype)),
        is_valid(is_within(entry, job.bound, job.fault)),
        position(static_cast<int>(item.of(job.position))),
        head(item.of(job.heads) + static_cast<Address>(entry) * job.heads_stride),
        lists{item.of(job.links) - position * job.links_stride, job.links_stride} {}

  // Of the updates to one destination, exactly one is its owner.
  TW_DEVICE bool is_owner() const { return is_valid && at<int>(head) == position; }

  At item;
  int64_t entry;
  bool is_valid;
  int position;
  Address head;
  Lists lists;
};

template <class At>
__global__ void link_kernel(const __grid_constant__ ScatterJob job) {
  for_each_item(job.walk.count, [&](int64_t number) {
    const Update<At> update(job, number);
    if (!update.is_valid) return;
    if (job.pass == ScatterJob::Pass::clear) {
      at<int>(update.head) = kEnd;
    } else if (job.pass == ScatterJob::Pass::sort) {
      if (update.is_owner()) update.lists.sort(update.position);
    } else if (static_cast<Reduce>(job.reduce) == Reduce::none) {
      atomicMax(&at<int>(update.head), update.position);
    } else {
      update.lists.next(update.position) = atomicExch(&at<int>(update.head), update.position);
    }
  });
}

// T is the compute type of a reduction, or void to overwrite.
template <class T, class At>
__global__ void scatter_kernel(const __grid_constant__ ScatterJob job) {
  for_each_item(job.walk.count, [&](int64_t number) {
    const Update<At> update(job, number);
    if (!update.is_owner()) return;
    const Address to = update.item.of(job.table) + update.entry * job.table_stride;
    const Address value = update.item.of(job.values);
    if constexpr (std::is_void_v<T>) {
      job.values.data == 0 ? store_bits(to, job.size, job.constant)
                           : move_item(value, to, job.size);
    } else {
      reduce_list<T>(job, update.lists, update.lists.first(update.position),
                     value - update.position * job.values_stride, to);
    }
  });
}

}  // namespace

void Queue::launch(const GatherJob& job) {
  visit_coordinates(job.walk,
                    [&]<class At>() { start(gather_kernel<At>, grid_for(job.walk.count), job); });
}

void Queue::launch(const ScatterJob& job) {
  const DType type = compute_type(static_cast<DType>(job.table.dtype));
  visit_coordinates(job.walk, [&]<class At>() {
    start(job.pass != ScatterJob::Pass::apply               ? link_kernel<At>
          : static_cast<Reduce>(job.reduce) == Reduce::none ? scatter_kernel<void, At>
          : type == DType::f32                              ? scatter_kernel<float, At>
          : type == DType::f64                              ? scatter_kernel<double, At>
          : type == DType::i32                              ? scatter_kernel<std::int32_t, At>
                                                            : scatter_kernel<int64_t, At>,
          grid_for(job.walk.count), job);
  });
}

}  // namespace tilewright::cuda
