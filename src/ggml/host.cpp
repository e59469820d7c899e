#include "ggml/host.hpp"

#include <dlfcn.h>

#include <cstdio>
#include <string_view>

#include "core/text.hpp"

namespace tilewright::ggml {
namespace {

// Git shortens a hash to no fixed length. A tree without history has none, and then the probes
// decide alone.
bool same_commit(std::string_view a, std::string_view b) {
  a = a.substr(0, a.find('-'));
  b = b.substr(0, b.find('-'));
  return a == "unknown" || b == "unknown" || a.starts_with(b) || b.starts_with(a);
}

}  // namespace

void Host::log(ggml_log_level level, const char* message) const {
  if (log_internal != nullptr) return log_internal(level, "tilewright: %s\n", message);
  std::fprintf(stderr, "tilewright: %s\n", message);
}

std::string connect(const void* caller, Host& found) {
  Dl_info place{};
  dladdr(caller, &place);
  // For the program itself this is null, with which dlsym searches the whole process.
  void* library = dlopen(place.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  const char* missing = nullptr;
#define TW_GGML_FIND(name)                                                            \
  found.name = reinterpret_cast<decltype(found.name)>(dlsym(library, "ggml_" #name)); \
  if (found.name == nullptr) missing = "ggml_" #name;
  TW_GGML_FUNCTIONS(TW_GGML_FIND)
#undef TW_GGML_FIND

  if (found.version == nullptr || found.commit == nullptr) {
    return "this ggml does not tell its version: it is old, or was not built as a shared library";
  }
  if (std::string_view(found.version()) != TW_GGML_VERSION ||
      !same_commit(found.commit(), TW_GGML_COMMIT)) {
    return concat("it was built for ggml " TW_GGML_VERSION " (" TW_GGML_COMMIT "), and this is ",
                  found.version(), " (", found.commit(), ")");
  }
  if (missing != nullptr) return concat("this ggml lacks ", missing);
  found.cpu = found.backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (found.cpu == nullptr) return "ggml's CPU back end must be loaded first";
  if (std::string fault = probe_layouts(found); !fault.empty()) {
    return concat("this ggml is not the one it was built for: it differs in ", fault);
  }
  found.stock_cpu = *found.cpu;
  found.stock_registry = *found.cpu->reg;
  return {};
}

}  // namespace tilewright::ggml
