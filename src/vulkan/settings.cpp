#include "vulkan/settings.hpp"

#include <cstdlib>
#include <map>
#include <sstream>

#include "core/text.hpp"

namespace tilewright::vulkan {
namespace {

void hide_features(Settings& settings, const char* mask) {
  const std::map<std::string, bool*> features{{"float64", &settings.float64},
                                              {"matrices", &settings.matrices},
                                              {"float_atomics", &settings.float_atomics},
                                              {"float_modes", &settings.float_modes},
                                              {"exact_division", &settings.exact_division},
                                              {"timestamps", &settings.timestamps},
                                              {"limits", &settings.limits}};
  std::istringstream names(mask);
  for (std::string name; std::getline(names >> std::ws, name, ',');) {
    if (!features.contains(name)) {
      std::string choices;
      for (const auto& each : features) choices += concat(each.first, ", ");
      fail<ValueError>("TILEWRIGHT_VULKAN_MASK", "expected some of ", choices, "got '", name, "'");
    }
    *features.at(name) = false;
  }
}

double read_factor(const char* text) {
  std::istringstream stream(text);
  double factor = 0;
  if (!(stream >> factor) || !stream.eof() || factor < 1e-3 || factor > 1e3)
    fail<ValueError>("TILEWRIGHT_VULKAN_WORK", "expected a factor of 0.001 to 1000, got '", text,
                     "'");
  return factor;
}

}  // namespace

Settings Settings::read() {
  Settings settings;
  if (const char* mask = std::getenv("TILEWRIGHT_VULKAN_MASK")) hide_features(settings, mask);
  if (const char* work = std::getenv("TILEWRIGHT_VULKAN_WORK")) settings.work = read_factor(work);
  settings.forces_staging = std::getenv("TILEWRIGHT_VULKAN_STAGING") != nullptr;
  return settings;
}

}  // namespace tilewright::vulkan
