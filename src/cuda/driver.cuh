// What only the driver's interface can do. The tests replace this file.
#pragma once

#include <dlfcn.h>

namespace tilewright::cuda {

// The runtime has loaded the driver by the time that it lists a device. The result may be null.
template <class Argument>
auto driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  return reinterpret_cast<int (*)(Argument)>(driver == nullptr ? nullptr : dlsym(driver, name));
}

// The calling thread's CUcontext. It is null until the thread has used a device.
inline void* current_context() {
  static const auto get = driver_function<void**>("cuCtxGetCurrent");
  void* context = nullptr;
  return get != nullptr && get(&context) == 0 ? context : nullptr;
}

inline void set_current_context(void* context) {
  static const auto set = driver_function<void*>("cuCtxSetCurrent");
  if (set != nullptr) set(context);
}

}  // namespace tilewright::cuda
