// Each op in its plainest form, in float64: the oracle of the checks. Arguments must be valid and
// on the host. Results may have any dtype.
#pragma once

#include "tilewright/tilewright.hpp"

namespace tilewright::reference {

// Tensors must have a heads axis.
void attention(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
               const AttentionOptions& options);

void merge_attention(std::span<const TensorView> outs, std::span<const TensorView> lses,
                     const TensorView& out, const TensorView& lse);

}  // namespace tilewright::reference
