// Loops that only load the CPU. The benchmarks time them to find its ceilings.
#pragma once

#include <cstddef>

#include "core/arithmetic.hpp"
#include "tilewright/context.hpp"

namespace tilewright {

// Returns the floating-point operations done.
double probe_multiply_add(int64_t rounds, bool bf16, Context& context);

// Reads the bytes, and streams them to `destination` unless that is null.
void probe_memory(const std::byte* source, std::byte* destination, int64_t bytes, Context& context);

}  // namespace tilewright
