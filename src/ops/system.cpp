#include "tilewright/system.hpp"

#include "core/workspace.hpp"
#include "ops/backend.hpp"
#include "ops/runtime.hpp"

namespace tilewright {
namespace {

// Null if the build left it out.
const Backend* built_backend(Device::Kind kind) {
#ifdef TW_WITH_CUDA
  if (kind == Device::Kind::cuda) return &cuda_backend();
#endif
#ifdef TW_WITH_VULKAN
  if (kind == Device::Kind::vulkan) return &vulkan_backend();
#endif
  return kind == Device::Kind::cpu ? &cpu_backend() : nullptr;
}

int device_count(Device::Kind kind) {
  const Backend* backend = built_backend(kind);
  if (backend == nullptr) return 0;
  return backend->runtime == nullptr ? 1 : static_cast<int>(backend->runtime->models().size());
}

std::string obstacle_of(Device device) {
  Runtime* runtime = built_backend(device.kind)->runtime;
  return runtime == nullptr ? "" : runtime->obstacle(device.index);
}

bool kernel_exists(std::string_view name) {
  const auto has_it = [name](Device device) {
    return std::ranges::count(kernels(device), name) > 0;
  };
  // Listing the devices would start their drivers.
  return has_it(Device{}) || std::ranges::any_of(devices(), has_it);
}

}  // namespace

const Backend& backend_for(std::string_view op, Device device) {
  if (device == Device{}) return cpu_backend();
  const int count = device_count(device.kind);
  if (device.index < 0 || device.index >= count) {
    fail<NotImplementedError>(op, "there is no ", device, ": ",
                              count == 0 ? why_absent(device.kind) : concat("found ", count));
  }
  if (const std::string obstacle = obstacle_of(device); !obstacle.empty())
    fail<NotImplementedError>(op, device, " cannot be used: ", obstacle);
  return *built_backend(device.kind);
}

Runtime& runtime_for(std::string_view op, Device device) {
  return *backend_for(op, device).runtime;
}

std::string_view version() { return TW_VERSION; }

std::vector<Device> devices() {
  std::vector<Device> found;
  for (const auto kind : {Device::Kind::cpu, Device::Kind::cuda, Device::Kind::vulkan}) {
    for (int index = 0; index < device_count(kind); ++index) {
      if (obstacle_of({kind, index}).empty()) found.push_back({kind, index});
    }
  }
  return found;
}

std::string model_of(Device device) {
  Runtime* runtime = backend_for("model_of", device).runtime;
  return runtime == nullptr ? cpu_targets().front() : runtime->models()[device.index];
}

std::string why_absent(Device::Kind kind) {
  std::string obstacle;
  for (int index = 0; index < device_count(kind); ++index) {
    obstacle = obstacle_of({kind, index});
    if (obstacle.empty()) return "";
  }
  if (!obstacle.empty()) return obstacle;
  if (const Backend* backend = built_backend(kind)) return backend->runtime->absence();
  return concat("this build has no back end for it, which needs ",
                kind == Device::Kind::cuda ? "nvcc" : "glslc and the Vulkan headers");
}

std::vector<std::string> kernels(Device device) {
  return backend_for("kernels", device).kernel_names();
}

// The one part of a context that needs to know the kernels.
void Context::force_kernel(std::string_view name) {
  if (!name.empty() && !kernel_exists(name)) {
    fail<ValueError>("force_kernel", "expected a name from kernels(), got '", name, "'");
  }
  state_->forced_kernel = name;
}

}  // namespace tilewright
