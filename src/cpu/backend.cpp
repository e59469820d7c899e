// Gathers the kernels of every target that this CPU runs.

#include "ops/backend.hpp"

#include <algorithm>
#include <cstdlib>

#include "cpu/target.hpp"
#include "tilewright/system.hpp"

namespace tilewright {
namespace cpu {

// The build defines TW_TARGETS as TW_EACH(name) for each file in simd/targets.
#define TW_EACH(name) \
  namespace name {    \
  Target describe();  \
  }
TW_TARGETS
#undef TW_EACH

namespace {

std::vector<Target> find_targets() {
#define TW_EACH(name) name::describe(),
  std::vector<Target> targets{TW_TARGETS};
#undef TW_EACH
  std::erase_if(targets, [](const Target& target) { return !target.runs_here; });
  std::ranges::sort(targets, std::greater{}, &Target::preference);

  const char* forced = std::getenv("TILEWRIGHT_CPU_TARGET");
  if (forced == nullptr || *forced == '\0') return targets;
  std::string choices;
  for (const Target& target : targets) {
    if (target.name == forced) return {target};
    choices += concat(choices.empty() ? "" : ", ", target.name);
  }
  fail<ValueError>("TILEWRIGHT_CPU_TARGET", "expected one that this CPU runs (", choices,
                   "), got '", forced, "'");
}

}  // namespace

const std::vector<Target>& active_targets() {
  static const std::vector<Target> targets = find_targets();
  return targets;
}

}  // namespace cpu

const Backend& cpu_backend() {
  static const Backend backend = [] {
    Backend gathered;
    for (const cpu::Target& target : cpu::active_targets()) target.add_kernels(gathered);
    return gathered;
  }();
  return backend;
}

std::vector<std::string> cpu_targets() {
  std::vector<std::string> names;
  for (const cpu::Target& target : cpu::active_targets()) names.emplace_back(target.name);
  return names;
}

}  // namespace tilewright
