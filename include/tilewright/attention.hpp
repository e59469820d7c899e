#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "tilewright/context.hpp"
#include "tilewright/tensor.hpp"

namespace tilewright {

inline constexpr std::int64_t kMaxHeadSize = 576;

enum class Causal : std::uint8_t {
  none,
  bottom_right,  ///< The last query sees every key in use.
  top_left,      ///< The first query sees the first key alone, as with PyTorch's is_causal.
};

/// How many keys a query sees before and after its own position. Empty is unbounded.
struct Window {
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};
};

/// A score is scale·q·k, then softcap, then the biases and ALiBi, then the masks.
/// Query i sits at position i under Causal::top_left, and otherwise at i + keys in use - rows.
struct AttentionOptions {
  std::optional<double> scale{};                      ///< 1/√d if empty.
  std::array<std::optional<TensorView>, 2> biases{};  ///< Broadcast to [..., heads, rows, keys].
  std::optional<TensorView> mask{};  ///< Boolean, broadcast likewise; true means attend.
  Causal causal = Causal::none;
  Window window{};
  std::optional<double> softcap{};           ///< A score s becomes softcap·tanh(s / softcap).
  std::optional<TensorView> alibi_slopes{};  ///< [..., heads]; adds -slope·|position - key|.
  std::optional<TensorView> sinks{};         ///< [..., heads]; one more logit, with no value.
  std::optional<TensorView> kv_lengths{};    ///< [...], int32 or int64; the keys in use.
  std::optional<TensorView> lse{};           ///< Output: float32 log-sum-exp, [..., heads, rows].
};

/// The shape of attention's result: [..., heads, rows, dv].
Dims attention_shape(const TensorView& q, const TensorView& k, const TensorView& v);

/// out = softmax(scores)·v for q [..., heads, rows, d], k [..., kv_heads, keys, d] and
/// v [..., kv_heads, keys, dv]. Batch dimensions broadcast. out has q's dtype.
void attention(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
               const AttentionOptions& options = {}, Context& context = default_context());

/// Combines the results outs[i] [..., dv] and lses[i] [...] of attention over disjoint key ranges
/// into the result over their union.
void merge_attention(std::span<const TensorView> outs, std::span<const TensorView> lses,
                     const TensorView& out, const TensorView& lse,
                     Context& context = default_context());

}  // namespace tilewright
