// The ggml that loaded the plug-in.
//
// The plug-in links against no ggml. A process may hold several copies, of several versions, and
// only the one that called ggml_backend_init is the right one.
#pragma once

#include <string>

#include "ggml/abi.hpp"

namespace tilewright::ggml {

// clang-format off
#define TW_GGML_FUNCTIONS(EACH)                                                                    \
  EACH(version) EACH(commit) EACH(log_internal) EACH(op_name) EACH(type_name) EACH(type_size)      \
  EACH(blck_size) EACH(init) EACH(free) EACH(new_tensor_2d) EACH(transpose) EACH(flash_attn_ext)   \
  EACH(custom_4d) EACH(new_graph_custom) EACH(build_forward_expand) EACH(can_fuse_subgraph_ext)    \
  EACH(backend_dev_by_type) EACH(backend_dev_backend_reg) EACH(backend_dev_init)                   \
  EACH(backend_free) EACH(backend_cpu_buffer_type) EACH(backend_buft_alloc_buffer)                 \
  EACH(backend_buft_is_host) EACH(backend_buffer_free)
// clang-format on

struct Host {
  // Each is the function of that name, less the prefix "ggml_".
#define TW_GGML_MEMBER(name) decltype(&ggml_##name) name;  // NOLINT(bugprone-macro-parentheses)
  TW_GGML_FUNCTIONS(TW_GGML_MEMBER)
#undef TW_GGML_MEMBER

  void log(ggml_log_level level, const char* message) const;

  // The CPU device, and what it and its registry entry were before the plug-in changed them.
  ggml_backend_device* cpu;
  ggml_backend_device stock_cpu;
  ggml_backend_reg stock_registry;

  template <class Function>
  Function* stock_function(const char* name) const {
    return reinterpret_cast<Function*>(stock_registry.iface.get_proc_address(cpu->reg, name));
  }
};

// It is set once, before ggml can call anything else here.
inline Host host{};

// Finds the ggml that holds the code at `caller`. Each returns why that ggml will not do, or
// nothing.
std::string connect(const void* caller, Host& found);
std::string probe_layouts(const Host& found);

}  // namespace tilewright::ggml
