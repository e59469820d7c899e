#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tilewright/tensor.hpp"

namespace tilewright {

std::string_view version();

/// The devices that ops can run on.
std::vector<Device> devices();

/// A GPU's product name, or the CPU's instruction set.
std::string model_of(Device device);

/// Why there is no device of a kind. It is empty if there is one.
std::string why_absent(Device::Kind kind);

/// The instruction sets in use, best first: all that were built and that this CPU runs, or the one
/// that the environment variable TILEWRIGHT_CPU_TARGET names.
std::vector<std::string> cpu_targets();

/// The CPU's features that matter to tensor kernels, such as "avx512_vnni", less those that the
/// environment variable TILEWRIGHT_CPU_MASK hides.
std::vector<std::string> cpu_features();

/// The kernels of a device, each named "op.variant.target".
std::vector<std::string> kernels(Device device = {});

}  // namespace tilewright
