#pragma once

#include <array>
#include <optional>
#include <span>

#include "core/arithmetic.hpp"
#include "tilewright/tensor.hpp"

namespace tilewright {

// A window that reaches every key, yet can be added to any position.
inline constexpr int64_t kUnbounded = int64_t{1} << 60;

// One attention call, checked. Every view is broadcast to [batch..., heads, rows, columns], with
// axes of size 1 where the argument has none.
struct AttentionProblem {
  Dims batch;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t rows = 0;
  int64_t keys = 0;
  int64_t d = 0;
  int64_t dv = 0;

  TensorView q, k, v, out;
  std::array<std::optional<TensorView>, 2> biases;
  std::optional<TensorView> mask, alibi_slopes, sinks, lse;
  std::optional<TensorView> kv_lengths;  // [batch...]; the back end checks the values.

  float scale = 1;
  float softcap = 0;  // Zero for none.

  // Causality and the window together: position p sees the keys p - left to p + right.
  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
  bool top_left = false;  // Whether the first query, not the last, is aligned with its key.

  bool out_overlaps_input = false;

  int64_t group() const { return heads / kv_heads; }
};

// One merge_attention call, checked. The parts have the shapes of the results.
struct MergeProblem {
  std::span<const TensorView> outs, lses;
  TensorView out, lse;
  bool result_overlaps_input = false;
};

}  // namespace tilewright
