// Which of a device's memory types a buffer should have.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace tilewright::vulkan {

// Bits of VkMemoryPropertyFlags. A type with any other bit needs a feature, or is for images.
inline constexpr std::uint32_t kDeviceLocal = 1;
inline constexpr std::uint32_t kMappable = 2 | 4;  // Visible to the host, and coherent.
inline constexpr std::uint32_t kHostCached = 8;

enum class Place : std::uint8_t {
  host,    // For staging and jobs.
  device,  // A tensor that is reached through staging.
  shared,  // A tensor on an integrated GPU, which is mapped if it can be.
};

// Positions in `types`, best first. An integrated GPU's local memory may be a small part of the
// machine's, so its tensors go on to the rest.
inline std::vector<std::uint32_t> rank_memory_types(std::span<const std::uint32_t> types,
                                                    Place place) {
  std::vector<std::uint32_t> wishes;
  if (place == Place::shared)
    wishes = {kDeviceLocal | kMappable | kHostCached, kDeviceLocal | kMappable};
  if (place != Place::host) wishes.push_back(kDeviceLocal);
  if (place != Place::device) wishes.insert(wishes.end(), {kMappable | kHostCached, kMappable});

  std::vector<std::uint32_t> ranked;
  for (const std::uint32_t wish : wishes) {
    for (std::uint32_t type = 0; type < types.size(); ++type) {
      const bool is_plain = types[type] <= (kDeviceLocal | kMappable | kHostCached);
      if (is_plain && (types[type] & wish) == wish && std::ranges::count(ranked, type) == 0)
        ranked.push_back(type);
    }
  }
  return ranked;
}

}  // namespace tilewright::vulkan
