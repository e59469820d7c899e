// The shaders that the build embedded.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace tilewright::vulkan {

// Every shader's push constants.
struct Push {
  std::uint64_t job_address, fault_address;
  std::uint32_t group_count;
  std::uint32_t two = 2;
};

// What a device will keep if a shader asks. Otherwise its compiler may assume these away.
struct FloatModes {
  bool nan_32, nan_64;  // And infinities and signed zeros.
  bool subnormals_32, subnormals_64;
};

bool has_shader(std::string_view name);

// The code, asking for all of these modes.
std::vector<std::uint32_t> spirv_of(std::string_view name, FloatModes modes);

}  // namespace tilewright::vulkan
