#include "interpreter.hpp"

#include <nanobind/nanobind.h>
#include <pthread.h>

#include <chrono>
#include <thread>

namespace tilewright::python {
namespace {

// The GIL guards these.
int threads_in_calls = 0;
bool has_run_exit_functions = false;
bool is_exiting = false;

thread_local int own_calls = 0;  // They may nest.
thread_local bool is_exiting_thread = false;

void sleep_without_gil() {
  const nanobind::gil_scoped_release release;
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void wait_for_calls(void* /*payload*/) noexcept {
  if (!has_run_exit_functions) return;  // The list was only cleared.
  is_exiting = is_exiting_thread = true;
  while (threads_in_calls > (own_calls > 0 ? 1 : 0)) sleep_without_gil();
}

}  // namespace

InFlight::InFlight() {
  if (own_calls++ > 0) return;
  if (is_exiting && !is_exiting_thread) {
    PyEval_SaveThread();
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
  ++threads_in_calls;
}

InFlight::~InFlight() {
  if (--own_calls == 0) --threads_in_calls;
}

void wait_for_calls_at_exit() {
  // An exit function may still need other threads' calls. Their arguments are dropped only after
  // the last of them has run, so it is this capsule's destructor that waits.
  const nanobind::capsule last(&is_exiting, wait_for_calls);
  nanobind::module_::import_("atexit").attr("register")(
      nanobind::cpp_function([](nanobind::handle) { has_run_exit_functions = true; }), last);
  pthread_atfork(nullptr, nullptr, [] { threads_in_calls = own_calls > 0 ? 1 : 0; });
}

}  // namespace tilewright::python
