#include "tilewright/context.hpp"

#include "core/workspace.hpp"

namespace tilewright {

Context::Context(Executor& executor) : state_(std::make_unique<State>()) {
  state_->executor = &executor;
}

Context::~Context() = default;

Executor& Context::executor() const { return *state_->executor; }
void Context::set_stream(void* stream) { state_->stream = stream; }
void* Context::stream() const { return state_->stream; }
std::string_view Context::forced_kernel() const { return state_->forced_kernel; }
std::string_view Context::last_kernel() const { return state_->last_kernel; }

Context& default_context() {
  thread_local Context context;
  return context;
}

}  // namespace tilewright
