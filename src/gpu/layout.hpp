// From views to the walks and operands of a job.
#pragma once

#include "core/loop_nest.hpp"
#include "gpu/queue.hpp"

namespace tilewright::gpu {

Divisor divisor_of(int64_t size);

inline Address address(const void* pointer) { return reinterpret_cast<Address>(pointer); }

inline int64_t byte_stride(const TensorView& view, int axis) {
  return view.strides[axis] * size_of(view.dtype);
}

// Entry 0 of an indexed axis, which a loop nest repeats.
inline TensorView first_entry(const TensorView& view, int dim) { return slice(view, dim, 0, 1); }

// Merged loops over some views, in the order of the first one's memory.
class Loops {
 public:
  Loops(const Dims& shape, std::span<const TensorView* const> views);

  // An item is `step` entries along each of the first `axes` axes.
  Walk walk(int64_t step = 1, int axes = 1) const;

  // Its access is for runs of `lanes` elements.
  Strided operand(int which, int64_t lanes = 1) const;

  // The largest size, up to 16 bytes, in which the rows of two operands can be moved. The innermost
  // axis then counts those. Other operands must be constant along it. Kernels add multiples of
  // `entry_stride` to an address.
  int64_t widen_items(int first, int second, int64_t entry_stride);

  LoopNest nest;

 private:
  std::span<const TensorView* const> views_;
};

// A fresh tensor in the queue's scratch memory.
TensorView scratch_tensor(Queue& queue, DType dtype, const Dims& sizes);

void copy_within(Queue& queue, const TensorView& from, const TensorView& to);
void fill_with_zeros(Queue& queue, const TensorView& view);

}  // namespace tilewright::gpu
