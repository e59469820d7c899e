// ggml changes its structs without changing its version. So this has ggml build some objects, and
// looks for known values where the plug-in expects them. It follows no pointer that it has not
// checked.

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/text.hpp"
#include "ggml/host.hpp"
#include "ggml/tensors.hpp"

namespace tilewright::ggml {
namespace {

template <class T>
auto owned(T* pointer, void (*release)(T*)) {
  return std::unique_ptr<T, void (*)(T*)>(pointer, release);
}

const char* probe_graph(const Host& found) {
  alignas(64) std::byte memory[16384]{};
  const auto arena = owned(found.init({sizeof(memory), memory, false}), found.free);
  ggml_tensor* q = found.new_tensor_2d(arena.get(), GGML_TYPE_F32, 8, 3);
  if (q->data != q + 1 || q->ne[1] != 3 || q->nb[1] != 32) return "its tensors";

  ggml_tensor* turned = found.transpose(arena.get(), q);
  ggml_tensor* attention = found.flash_attn_ext(arena.get(), q, q, q, nullptr, 2, 0, 5);
  if (turned->view_src != q || attention->src[2] != q || float_parameter(*attention, 2) != 5) {
    return "its tensors";
  }
  const ggml_tensor* custom =
      found.custom_4d(arena.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, nullptr, 7, memory);
  ggml_custom_op_params parameters;
  std::memcpy(&parameters, custom->op_params, sizeof(parameters));
  if (custom->op != GGML_OP_CUSTOM || parameters.n_tasks != 7 || parameters.userdata != memory ||
      turned->op != GGML_OP_TRANSPOSE || attention->op != GGML_OP_FLASH_ATTN_EXT ||
      std::strcmp(found.op_name(GGML_OP_MUL_MAT_ID), "MUL_MAT_ID") != 0 ||
      std::strcmp(found.op_name(GGML_OP_SOFT_MAX), "SOFT_MAX") != 0) {
    return "its ops";
  }

  ggml_cgraph* graph = found.new_graph_custom(arena.get(), 8, false);
  found.build_forward_expand(graph, attention);
  const bool fits = static_cast<void*>(graph->nodes) == graph + 1 && graph->n_nodes == 1 &&
                    (attention->flags & GGML_TENSOR_FLAG_COMPUTE) != 0;
  return fits ? nullptr : "its graphs";
}

const char* probe_backend(const Host& found) {
  const ggml_backend_reg* registry = found.backend_dev_backend_reg(found.cpu);
  if (registry->api_version != GGML_BACKEND_API_VERSION || found.cpu->reg != registry) {
    return "its devices";
  }
  const auto backend = owned(found.backend_dev_init(found.cpu, nullptr), found.backend_free);
  if (!backend || backend->device != found.cpu || backend->iface.graph_compute == nullptr) {
    return "its back ends";
  }
  ggml_backend_buffer_type* type = found.backend_cpu_buffer_type();
  const auto buffer = owned(found.backend_buft_alloc_buffer(type, 192), found.backend_buffer_free);
  const bool fits = buffer && buffer->buft == type && buffer->size == 192 &&
                    type->iface.get_alignment != nullptr && type->device == nullptr;
  return fits ? nullptr : "its buffers";
}

}  // namespace

std::string probe_layouts(const Host& found) {
  if (const char* fault = probe_graph(found)) return fault;
  for (const auto& [type, dtype] : kTypes) {
    if (found.blck_size(type) != values_in(dtype) ||
        std::cmp_not_equal(found.type_size(type), size_of(dtype))) {
      return concat("its ", dtype);
    }
  }
  const char* fault = probe_backend(found);
  return fault != nullptr ? fault : "";
}

}  // namespace tilewright::ggml
