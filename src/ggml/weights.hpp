// Weights, and the buffers that hold them in panels.
//
// Only weights that ggml would have copied to repack them are packed. The others stay mapped from
// their file, as in stock llama.cpp. So the plug-in adds neither memory nor time to a load.
#pragma once

#include "ggml/abi.hpp"
#include "tilewright/matmul.hpp"

namespace tilewright::ggml {

void set_up_weight_buffers();

ggml_backend_buffer_type* packed_buffer_type();

// What llama.cpp tries for a weight, in order, before plain memory. The list ends with null.
ggml_backend_buffer_type** weight_buffer_types(ggml_backend_device*) noexcept;

// Whether ggml would have repacked the weights of a product.
bool is_worth_packing(const ggml_tensor& product);

bool is_packed(const ggml_tensor& tensor);
bool reads_packed(const ggml_tensor& node);

// The last `rank` axes of a tensor that has a view. Empty for a part of packed weights that is not
// made of whole matrices.
std::optional<Weights> weights_of(const ggml_tensor& tensor, int rank);

}  // namespace tilewright::ggml
