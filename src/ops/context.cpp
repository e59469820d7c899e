#include "tilewright/context.hpp"

#include "core/text.hpp"
#include "core/workspace.hpp"
#include "tilewright/system.hpp"

namespace tilewright {
namespace {

bool kernel_exists(std::string_view name) {
  const auto has_it = [name](Device device) {
    return std::ranges::count(kernels(device), name) > 0;
  };
  // Listing the devices would start their drivers.
  return has_it(Device{}) || std::ranges::any_of(devices(), has_it);
}

}  // namespace

Context::Context(Executor& executor) : state_(std::make_unique<State>()) {
  state_->executor = &executor;
}

Context::~Context() = default;

Executor& Context::executor() const { return *state_->executor; }
void Context::set_stream(void* stream) { state_->stream = stream; }
void* Context::stream() const { return state_->stream; }
std::string_view Context::forced_kernel() const { return state_->forced_kernel; }
std::string_view Context::last_kernel() const { return state_->last_kernel; }

void Context::force_kernel(std::string_view name) {
  if (!name.empty() && !kernel_exists(name)) {
    fail<ValueError>("force_kernel", "expected a name from kernels(), got '", name, "'");
  }
  state_->forced_kernel = name;
}

Context& default_context() {
  thread_local Context context;
  return context;
}

}  // namespace tilewright
