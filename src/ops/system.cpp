#include "tilewright/system.hpp"

#include "ops/backend.hpp"

namespace tilewright {

const Backend& backend_for(std::string_view op, Device device) {
  if (device != Device{}) fail<NotImplementedError>(op, "this build has no back end for ", device);
  return cpu_backend();
}

std::string_view version() { return TW_VERSION; }

std::vector<Device> devices() { return {Device{}}; }

std::vector<std::string> kernels(Device device) {
  return backend_for("kernels", device).kernel_names();
}

}  // namespace tilewright
