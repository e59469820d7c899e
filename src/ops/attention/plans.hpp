// The plans behind tilewright/attention.hpp.
#pragma once

#include "ops/plan.hpp"
#include "tilewright/attention.hpp"

namespace tilewright {

// The results are out and, if options.lse is given or `wants_lse`, the log-sum-exp.
Plan plan_attention(const TensorView& q, const TensorView& k, const TensorView& v,
                    const AttentionOptions& options, const Out& out, bool wants_lse,
                    const Context& context);

// For q, k, v, the two biases and the sinks: empty if that gradient is not wanted.
using WantedGradients = std::array<std::optional<Out>, 6>;

// The results are the wanted gradients.
Plan plan_attention_backward(const TensorView& grad_out, const TensorView& q, const TensorView& k,
                             const TensorView& v, const TensorView& out,
                             const AttentionOptions& options,
                             const std::optional<TensorView>& grad_lse,
                             const WantedGradients& wanted, const Context& context);

// The results are k_pages and v_pages.
Plan plan_append_kv(const TensorView& k, const TensorView& v, const TensorView& k_pages,
                    const TensorView& v_pages, const TensorView& page_table,
                    const TensorView& kv_lengths, const std::optional<TensorView>& q_offsets,
                    const Context& context);

Plan plan_merge_attention(std::span<const TensorView> outs, std::span<const TensorView> lses,
                          const Out& out, const Out& lse, const Context& context);

}  // namespace tilewright
