#pragma once

#include <span>

#include "core/view.hpp"

namespace tilewright {

inline constexpr int kMaxLoopOperands = 32;

// The fewest nested loops that visit every element of some tensors once, in the order of the first
// tensor's memory. Axes are sorted, turned forwards for that tensor, and merged.
struct LoopNest {
  // The views broadcast to `shape`, which must not be empty. There are at least two axes.
  LoopNest(const Dims& shape, std::span<const TensorView* const> views);

  int rank = 0;
  int operands;
  int64_t sizes[kMaxRank];                      // The innermost first.
  int64_t strides[kMaxLoopOperands][kMaxRank];  // In bytes.
  int64_t starts[kMaxLoopOperands];             // In bytes, from the storage.
};

// Dense strides for a result of `shape`, in the axis order of the first view that spans it.
Dims strides_like(const Dims& shape, std::span<const TensorView* const> views);

}  // namespace tilewright
