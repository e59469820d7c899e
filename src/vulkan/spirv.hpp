// The shaders that the build embedded.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace tilewright::vulkan {

// Every shader's push constants.
struct Push {
  std::uint64_t job_address, fault_address;
  std::uint32_t first_group;
  std::uint32_t two = 2;
};

// The sum of some of 16, 32 and 64.
using Widths = std::uint32_t;

// The floats for which a device will do these if a shader asks. Otherwise it need not.
struct FloatModes {
  Widths keeps_nan = 0;  // And infinities and signed zeros.
  Widths keeps_subnormals = 0;
  Widths rounds_to_nearest = 0;
};

bool has_shader(std::string_view name);

// The code, asking for all of these modes.
std::vector<std::uint32_t> spirv_of(std::string_view name, FloatModes modes);

}  // namespace tilewright::vulkan
