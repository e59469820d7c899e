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
constexpr Mode kRoundingModeRte{4467, 4462};

void ask_for(Words& code, Mode mode, Widths widths) {
  if (widths == 0) return;
  code.insert(code.begin() + kHeaderWords, {2 << 16 | kOpCapability, mode.capability});
  auto first_mode = code.begin() + kHeaderWords;
  while ((*first_mode & 0xffff) != kOpExecutionMode) first_mode += *first_mode >> 16;
  const std::uint32_t entry_point = first_mode[1];
  for (const std::uint32_t bits : {16, 32, 64}) {
    if ((widths & bits) == 0) continue;
    first_mode =
        code.insert(first_mode, {4 << 16 | kOpExecutionMode, entry_point, mode.number, bits});
  }
}

}  // namespace

bool has_shader(std::string_view name) { return shaders().contains(name); }

// GLSL could ask only at build time, and a device that lacks a mode refuses the shader.
Words spirv_of(std::string_view name, FloatModes modes) {
  Words code = shaders().at(name);
  ask_for(code, kSignedZeroInfNanPreserve, modes.keeps_nan);
  ask_for(code, kDenormPreserve, modes.keeps_subnormals);
  ask_for(code, kRoundingModeRte, modes.rounds_to_nearest);
  return code;
}

}  // namespace tilewright::vulkan
