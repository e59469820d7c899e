// What the indexing kernels share.
#pragma once

#include "cuda/tile/walk.cuh"
#include "ops/elementwise/problem.hpp"
#include "tilewright/indexing.hpp"

namespace tilewright::cuda {

TW_DEVICE bool is_within(int64_t entry, int64_t bound, Address fault) {
  if (entry >= 0 && entry < bound) return true;
  report(fault, gpu::Fault::Kind::index, entry, bound);
  return false;
}

// The bits of an element of `dtype`, whose compute type is T.
template <class T>
TW_DEVICE uint64_t element_of(T value, DType dtype) {
  return narrow(to_bits<uint64_t>(value), compute_type(dtype), dtype);
}

// An integer's total wraps first, and the mean rounds down.
template <class T>
TW_DEVICE T mean_of(T total, int64_t count, DType dtype) {
  if constexpr (std::is_integral_v<T>) {
    const int64_t wrapped = from_bits<T>(widen(element_of(total, dtype), dtype));
    return static_cast<T>(wrapped / count - (wrapped % count < 0 ? 1 : 0));
  } else {
    return total / static_cast<T>(count);
  }
}

}  // namespace tilewright::cuda
