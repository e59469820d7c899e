#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace tilewright::vulkan {

// A driver's compiled pipelines on disk. It only saves time, so no failure is an error.
class CacheFile {
 public:
  explicit CacheFile(std::span<const std::uint8_t> driver_id);

  // Empty unless the file is whole: drivers may crash on damaged data.
  std::string read() const;
  void write(std::string_view data) const;

 private:
  std::string path_;  // Empty if there is no place for it.
};

}  // namespace tilewright::vulkan
