#include "vulkan/cache_file.hpp"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/text.hpp"

namespace tilewright::vulkan {
namespace {

std::string checksum(std::string_view data) {
  return std::to_string(std::hash<std::string_view>{}(data));
}

}  // namespace

CacheFile::CacheFile(std::span<const std::uint8_t> driver_id) {
  const char* caches = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  if (caches == nullptr && home == nullptr) return;
  path_ = concat(caches != nullptr ? caches : concat(home, "/.cache"), "/tilewright/vulkan-",
                 checksum({reinterpret_cast<const char*>(driver_id.data()), driver_id.size()}));
}

// The file is a line with the checksum, and then the data.
std::string CacheFile::read() const {
  std::ifstream file(path_, std::ios::binary);
  std::string expected;
  if (!std::getline(file, expected)) return "";
  std::ostringstream data;
  data << file.rdbuf();
  return checksum(data.view()) == expected ? std::move(data).str() : "";
}

void CacheFile::write(std::string_view data) const {
  if (path_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(path_).parent_path(), ignored);
  // Other processes see the old file or the new one, never a part.
  const std::string draft = concat(path_, ".", getpid());
  std::ofstream file(draft, std::ios::binary);
  file << checksum(data) << '\n' << data;
  file.close();
  if (file) std::filesystem::rename(draft, path_, ignored);
  std::filesystem::remove(draft, ignored);
}

}  // namespace tilewright::vulkan
