// The entry points.
//
// llama.cpp gives whole layers only to a GPU or to its first CPU device, and turns flash attention
// off if another device claims it. So the plug-in does not compete with ggml's CPU device: it wraps
// four of its functions. Which layers go to a GPU, and every op not claimed here, stay as they
// were.

#include <cstdio>

#include "core/text.hpp"
#include "ggml/backend.hpp"
#include "ggml/host.hpp"
#include "ggml/tensors.hpp"
#include "ggml/weights.hpp"
#include "tilewright/system.hpp"

namespace tilewright::ggml {
namespace {

constexpr const char* kName = "Tilewright";

// The plug-in's own entry has one more CPU device, which llama.cpp passes over. It is for programs
// that pick a device by name, and supports products and attention only where they run here.
ggml_backend_reg own_registry;
ggml_backend_device own_device;

char refusal[512];

ggml_backend* init_backend(ggml_backend_device* device, const char* parameters) noexcept {
  ggml_backend* stock = host.stock_cpu.iface.init_backend(host.cpu, parameters);
  if (stock == nullptr) return nullptr;
  try {
    return new Backend(stock, device);
  } catch (const std::exception&) {
    host.backend_free(stock);
    return nullptr;
  }
}

bool supports_op(ggml_backend_device* device, const ggml_tensor* node) noexcept {
  const bool packed = !is_view(*node) && reads_packed(*node);
  if (!packed && (device == host.cpu || !has_kernels(node->op))) {
    return host.stock_cpu.iface.supports_op(host.cpu, node);
  }
  try {
    Team alone;
    return claim_node(*node, Context(alone)).work && (!packed || is_worth_packing(*node));
  } catch (const std::exception&) {
    return false;
  }
}

bool supports_buffer_type(ggml_backend_device*, ggml_backend_buffer_type* type) noexcept {
  return type == packed_buffer_type() || host.stock_cpu.iface.supports_buft(host.cpu, type);
}

void set_use_reference(ggml_backend* backend, bool wanted) noexcept {
  if (Backend* ours = Backend::of(backend)) ours->use_reference(wanted);
  host.stock_function<void(ggml_backend*, bool)>("ggml_backend_cpu_set_use_ref")(backend, wanted);
}

void* find_function(ggml_backend_reg* registry, const char* name) noexcept {
  void* stock = host.stock_registry.iface.get_proc_address(host.cpu->reg, name);
  const std::string_view wanted = name;
  if (registry == &own_registry) return wanted == "ggml_backend_set_n_threads" ? stock : nullptr;
  if (stock == nullptr) return nullptr;
  if (wanted == "ggml_backend_cpu_set_use_ref") return reinterpret_cast<void*>(set_use_reference);
  if (wanted == "ggml_backend_dev_get_extra_bufts") {
    return reinterpret_cast<void*>(weight_buffer_types);
  }
  return stock;
}

void install() {
  set_up_weight_buffers();
  host.cpu->iface.init_backend = init_backend;
  host.cpu->iface.supports_op = supports_op;
  host.cpu->iface.supports_buft = supports_buffer_type;
  host.cpu->reg->iface.get_proc_address = find_function;

  own_device = *host.cpu;
  own_device.reg = &own_registry;
  own_device.iface.get_name = [](ggml_backend_device*) { return kName; };
  own_registry = *host.cpu->reg;
  own_registry.iface.get_name = [](ggml_backend_reg*) { return kName; };
  own_registry.iface.get_device_count = [](ggml_backend_reg*) { return std::size_t{1}; };
  own_registry.iface.get_device = [](ggml_backend_reg*, std::size_t) { return &own_device; };
}

// Returns why the plug-in stays out, or nothing.
std::string join(const void* caller, Host& found) {
  if (std::string reason = connect(caller, found); !reason.empty()) {
    return reason + "; `make llama-plugin LLAMA_CPP=FOLDER` builds it for another llama.cpp";
  }
  if (own_device.reg != nullptr) {
    return found.cpu == host.cpu ? "" : "it already serves another copy of ggml";
  }
  if (cpu_targets().front() == "portable") return "it has no fast kernels for this CPU";
  host = found;
  install();
  return {};
}

}  // namespace
}  // namespace tilewright::ggml

#pragma GCC visibility push(default)
extern "C" {

// ggml calls this when it loads the library. Null makes it go on without the plug-in.
ggml_backend_reg* ggml_backend_init() noexcept {
  using namespace tilewright::ggml;
  Host found{};
  const auto refuse = [&](const char* reason) -> ggml_backend_reg* {
    std::snprintf(refusal, sizeof(refusal), "the plug-in is not used: %s", reason);
    found.log(GGML_LOG_LEVEL_WARN, refusal);
    return nullptr;
  };
  try {
    const std::string reason = join(__builtin_return_address(0), found);
    return reason.empty() ? &own_registry : refuse(reason.c_str());
  } catch (const std::exception& error) {
    return refuse(error.what());
  }
}

// Why ggml_backend_init last returned null.
const char* tilewright_ggml_refusal() noexcept { return tilewright::ggml::refusal; }

// The lines of list_counts, valid until this thread's next call. Null if memory runs out.
const char* tilewright_ggml_report(bool reset) noexcept {
  try {
    thread_local std::string lines;
    lines = tilewright::ggml::list_counts(reset);
    return lines.c_str();
  } catch (const std::exception&) {
    return nullptr;
  }
}
}
#pragma GCC visibility pop
