// Matrix products in float32, float16 and bfloat16, and with quantised weights. Sums are kept in
// float32 and rounded once.
#pragma once

#include <optional>

#include "tilewright/context.hpp"
#include "tilewright/memory.hpp"
#include "tilewright/tensor.hpp"

namespace tilewright {

/// The shape of a·b.
Dims matmul_shape(const TensorView& a, const TensorView& b);

/// out = a·b for a [..., m, k] and b [..., k, n] of one dtype. Batch dimensions broadcast. A vector
/// counts as one row of a or one column of b, and that axis is left out of the result.
void matmul(const TensorView& a, const TensorView& b, const TensorView& out,
            Context& context = default_context());

/// The shape of x·weightᵀ.
Dims linear_shape(const TensorView& x, const TensorView& weight);

/// out = x·weightᵀ + bias for x [..., k] and weight [n, k] or [k]. The bias broadcasts to out,
/// which has x's dtype. The weight may have any float dtype, or be quantised: x is then rounded to
/// int8.
void linear(const TensorView& x, const TensorView& weight, const std::optional<TensorView>& bias,
            const TensorView& out, Context& context = default_context());

/// A view of weights: a plain tensor, or a Packed.
struct Weights {
  Weights() = default;
  Weights(const TensorView& plain, int in_panels_of = 0)
      : view(plain), panel_columns(in_panels_of) {}
  Weights(const Tensor& plain) : view(plain) {}

  TensorView view;
  int panel_columns = 0;  ///< Unless it is 0, the view's bytes are in pack's order.
};

/// Weights [n, k] or [experts, n, k], laid out for this CPU and no larger than before. With them, a
/// row's result has the same bits whatever the other rows are. Copies share the memory, which is no
/// format to store.
class Packed {
 public:
  DType dtype() const { return memory_.view().dtype; }
  operator Weights() const { return {memory_.view(), panel_columns_}; }

 private:
  friend Packed pack(const TensorView& weight, std::optional<DType> dtype, Context& context);
  Packed(Tensor memory, int panel_columns)
      : memory_(std::move(memory)), panel_columns_(panel_columns) {}

  Tensor memory_;
  int panel_columns_;
};

/// Packs weights, first converting them as copy does if a dtype is given.
Packed pack(const TensorView& weight, std::optional<DType> dtype = {},
            Context& context = default_context());

/// Gives the values back, as copy would from the weights before they were packed.
void unpack(const Weights& weights, const TensorView& out, Context& context = default_context());

enum class Activation : std::uint8_t { none, relu, gelu, gelu_tanh, silu };

/// What follows a product and its bias, in the same pass.
struct Epilogue {
  Activation activation = Activation::none;
  std::optional<TensorView> residual{};  ///< Broadcast to out. It may be out itself.
};

/// out = activation(x·weightᵀ + bias) + residual.
void linear(const TensorView& x, const Weights& weight, const std::optional<TensorView>& bias,
            const Epilogue& epilogue, const TensorView& out, Context& context = default_context());

/// out[t, c] = x[t] or x[t, c] times the transpose of weights[experts[t, c]]. weights is
/// [experts, n, k], experts is int32 or int64 [tokens, chosen], and out is [tokens, chosen, n].
void linear_experts(const TensorView& x, const Weights& weights, const TensorView& experts,
                    const TensorView& out, Context& context = default_context());

}  // namespace tilewright
