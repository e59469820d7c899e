#include "ggml/claims.hpp"

#include "core/text.hpp"
#include "ggml/host.hpp"
#include "ggml/tensors.hpp"
#include "ggml/weights.hpp"

namespace tilewright::ggml {

std::string why_unreadable(const ggml_tensor& node) {
  if (node.type != GGML_TYPE_F32) return "the result is not f32";
  for (const ggml_tensor* source : node.src) {
    if (source == nullptr) continue;
    if (!view_of(*source)) return concat("no kernel for this ", host.type_name(source->type));
    const ggml_backend_buffer* buffer = owner_of(*source).buffer;
    if (buffer == nullptr || host.backend_buft_is_host(buffer->buft)) continue;
    if (buffer->buft != packed_buffer_type()) return "ggml has repacked the weights";
    if (source != node.src[0] || node.op == GGML_OP_FLASH_ATTN_EXT) return "an operand is packed";
  }
  return {};
}

Claim claim_node(const ggml_tensor& node, const Context& context) {
  if (!has_kernels(node.op)) return Claim::refused("no kernel");
  if (std::string reason = why_unreadable(node); !reason.empty()) return Claim::refused(reason);
  if (node.op == GGML_OP_MUL_MAT) return claim_product(node, context);
  if (node.op == GGML_OP_MUL_MAT_ID) return claim_experts(node, context);
  return claim_flash_attention(node, context);
}

}  // namespace tilewright::ggml
