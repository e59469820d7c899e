// Reads ggml's tensors.
#pragma once

#include <array>
#include <bit>
#include <optional>
#include <utility>

#include "ggml/abi.hpp"
#include "tilewright/tensor.hpp"

namespace tilewright::ggml {

// clang-format off
inline constexpr auto kTypes = std::to_array<std::pair<ggml_type, DType>>({
    {GGML_TYPE_F32, DType::f32},   {GGML_TYPE_F16, DType::f16},       {GGML_TYPE_BF16, DType::bf16},
    {GGML_TYPE_I32, DType::i32},   {GGML_TYPE_Q8_0, DType::q8_0},     {GGML_TYPE_Q4_0, DType::q4_0},
    {GGML_TYPE_Q5_0, DType::q5_0}, {GGML_TYPE_Q4_K, DType::q4_k},     {GGML_TYPE_Q5_K, DType::q5_k},
    {GGML_TYPE_Q6_K, DType::q6_k}, {GGML_TYPE_IQ4_XS, DType::iq4_xs}, {GGML_TYPE_MXFP4, DType::mxfp4},
});
// clang-format on

// The last `rank` axes, outermost first. Empty if the type or the strides have no equivalent here.
std::optional<TensorView> view_of(const ggml_tensor& tensor, int rank = 4);

// The tensor that owns a view's memory.
inline const ggml_tensor& owner_of(const ggml_tensor& tensor) {
  return *(tensor.view_src != nullptr ? tensor.view_src : &tensor);
}

// Whether a node only gives a new shape to memory.
bool is_view(const ggml_tensor& node);

inline float float_parameter(const ggml_tensor& node, int index) {
  return std::bit_cast<float>(node.op_params[index]);
}

// Whether a node sets more than its first few sources and parameters, as a later ggml might.
bool has_unknown_options(const ggml_tensor& node, int known_sources, int known_parameters);

}  // namespace tilewright::ggml
