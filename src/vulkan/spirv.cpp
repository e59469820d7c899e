#include "vulkan/spirv.hpp"

#include <map>

namespace tilewright::vulkan {
namespace {

using Words = std::vector<std::uint32_t>;

const std::map<std::string_view, Words>& shaders() {
  static const std::map<std::string_view, Words> table{
#include "shader_table.inc"
  };
  return table;
}

// From the SPIR-V specification. An instruction's first word is its length and its opcode.
constexpr int kHeaderWords = 5;
constexpr std::uint32_t kOpExecutionMode = 16;
constexpr std::uint32_t kOpCapability = 17;

struct Mode {
  std::uint32_t capability, number;
};
constexpr Mode kDenormPreserve{4464, 4459};
constexpr Mode kSignedZeroInfNanPreserve{4466, 4461};

void ask_for(Words& code, Mode mode, std::uint32_t bits) {
  auto first_mode = code.begin() + kHeaderWords;
  while ((*first_mode & 0xffff) != kOpExecutionMode) first_mode += *first_mode >> 16;
  const std::uint32_t entry_point = first_mode[1];
  code.insert(first_mode, {4 << 16 | kOpExecutionMode, entry_point, mode.number, bits});
  code.insert(code.begin() + kHeaderWords, {2 << 16 | kOpCapability, mode.capability});
}

}  // namespace

bool has_shader(std::string_view name) { return shaders().contains(name); }

// GLSL could ask only at build time, and a device that lacks a mode refuses the shader.
Words spirv_of(std::string_view name, FloatModes modes) {
  Words code = shaders().at(name);
  if (modes.nan_32) ask_for(code, kSignedZeroInfNanPreserve, 32);
  if (modes.subnormals_32) ask_for(code, kDenormPreserve, 32);
  if (!name.ends_with("f64")) return code;
  if (modes.nan_64) ask_for(code, kSignedZeroInfNanPreserve, 64);
  if (modes.subnormals_64) ask_for(code, kDenormPreserve, 64);
  return code;
}

}  // namespace tilewright::vulkan
