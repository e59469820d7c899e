#include "ggml/tensors.hpp"

#include <algorithm>
#include <span>

namespace tilewright::ggml {

std::optional<TensorView> view_of(const ggml_tensor& tensor, int rank) {
  const auto* match = std::ranges::find(kTypes, tensor.type, &std::pair<ggml_type, DType>::first);
  if (match == kTypes.end()) return {};
  TensorView view;
  view.storage = tensor.data;
  view.dtype = match->second;
  for (int axis = rank - 1; axis >= 0; --axis) {
    const auto stride = static_cast<std::int64_t>(tensor.nb[axis]);
    const int values = axis == 0 ? values_in(view.dtype) : 1;
    if (stride % size_of(view.dtype) != 0 || tensor.ne[axis] % values != 0) return {};
    view.sizes.push_back(tensor.ne[axis] / values);
    view.strides.push_back(stride / size_of(view.dtype));
  }
  return view;
}

bool is_view(const ggml_tensor& node) {
  return node.op == GGML_OP_NONE || node.op == GGML_OP_RESHAPE || node.op == GGML_OP_VIEW ||
         node.op == GGML_OP_PERMUTE || node.op == GGML_OP_TRANSPOSE;
}

bool has_unknown_options(const ggml_tensor& node, int known_sources, int known_parameters) {
  const auto is_set = [](auto value) { return value != decltype(value){}; };
  return std::ranges::any_of(std::span(node.src).subspan(known_sources), is_set) ||
         std::ranges::any_of(std::span(node.op_params).subspan(known_parameters), is_set);
}

}  // namespace tilewright::ggml
