// The host's version of src/cuda/driver.cuh.
#pragma once

#include "streams.hpp"

namespace tilewright::cuda {

inline void* current_context() { return const_cast<int*>(emulator::context); }
inline void set_current_context(void* context) { emulator::context = static_cast<int*>(context); }

}  // namespace tilewright::cuda
