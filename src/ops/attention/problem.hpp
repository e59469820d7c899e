#pragma once

#include <array>
#include <optional>
#include <span>

#include "core/arithmetic.hpp"
#include "tilewright/attention.hpp"

namespace tilewright {

// A window that reaches every key, yet can be added to any position.
inline constexpr int64_t kUnbounded = int64_t{1} << 60;

// Where each sequence's rows and keys lie. The back end checks the values in these tensors.
struct Batching {
  Dims batch;
  int64_t rows = 0;  // Of each sequence, or of all together if they are packed.
  int64_t keys = 0;  // Likewise. If they are paged, what a row of the page table can hold.

  std::optional<TensorView> q_offsets{}, kv_offsets{};  // [sequences + 1]
  std::optional<TensorView> kv_lengths{};               // [batch...]
  std::optional<TensorView> page_table{};               // [sequences, pages of one]
  int64_t pages = 0;
  int64_t page_size = 0;

  // The longest sequence that the padded biases and mask cover.
  int64_t most_rows = kUnbounded;
  int64_t most_keys = kUnbounded;
};

// One attention call, checked. Every view is broadcast to [batch..., heads, rows, columns], with
// axes of size 1 where the argument has none. Paged keys are [pages, heads, page_size, columns].
struct AttentionProblem : Batching {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t d = 0;
  int64_t dv = 0;

  TensorView q, k, v, out;
  std::array<std::optional<TensorView>, 2> biases;
  std::optional<TensorView> mask, alibi_slopes, sinks, lse;

  float scale = 1;
  float softcap = 0;  // Zero for none.
  Precision precision = Precision::exact;

  // Causality and the window together: position p sees the keys p - left to p + right.
  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
  std::optional<int64_t> first_position;  // If empty, the last query is at the last key.

  int64_t group() const { return heads / kv_heads; }
};

// One attention_backward call, checked. Each gradient is arranged and broadcast like its argument,
// so it has a stride of zero along the axes that it sums over.
struct AttentionBackwardProblem {
  AttentionProblem forward;
  TensorView grad_out;
  std::optional<TensorView> grad_lse;
  AttentionGradients gradients;
};

template <class Gradients>
auto all_of(Gradients& gradients) {
  return std::array{&gradients.q,         &gradients.k,         &gradients.v,
                    &gradients.biases[0], &gradients.biases[1], &gradients.sinks};
}

// One append_kv call, checked. Keys come first and values second, arranged as for attention.
struct AppendProblem : Batching {
  std::array<TensorView, 2> sources, caches;
};

// One merge_attention call, checked. The parts have the shapes of the results.
struct MergeProblem {
  std::span<const TensorView> outs, lses;
  TensorView out, lse;
};

}  // namespace tilewright
