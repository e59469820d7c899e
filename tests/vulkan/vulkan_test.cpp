#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

#include "core/view.hpp"
#include "tilewright/tilewright.hpp"
#include "vulkan/cache_file.hpp"

namespace tilewright {
namespace {

constexpr Device kVulkan{Device::Kind::vulkan, 0};

Tensor number(float value) { return to(view(&value, {}), kVulkan); }

float read(const TensorView& element) {
  return *static_cast<float*>(to(element, Device{}).view().storage);
}

TEST(Validated, TheLayerIsLoaded) {
  ASSERT_EQ(why_absent(Device::Kind::vulkan), "");
  std::ifstream maps("/proc/self/maps");
  const std::string libraries(std::istreambuf_iterator<char>(maps), {});
  EXPECT_NE(libraries.find("VkLayer_khronos_validation"), std::string::npos);
}

TEST(Vulkan, HasCooperativeMatricesHere) {
  EXPECT_EQ(kernels(kVulkan).front(), "attention.prefill_matrices.vulkan");
}

TEST(Vulkan, ReachesPastTheBindingLimitAndTheGridLimit) {
  // The first has more than 128 MiB, and the second more groups than fit in a row.
  const Tensor large(DType::f32, {40, 1 << 20}, kVulkan);
  const TensorView column = select(large, 1, (1 << 20) - 1);
  copy(number(3), column);
  EXPECT_EQ(read(select(column, 0, 39)), 3);

  const Tensor narrow(DType::f32, {4300000, 2}, kVulkan);
  copy(slice(column, 0, 0, 2), narrow);
  EXPECT_EQ(read(select(select(narrow, 0, 4299999), 0, 1)), 3);
}

TEST(Vulkan, ManyOpsShareSubmissionsInOrder) {
  const Tensor total = number(0);
  for (int i = 0; i < 700; ++i) add({total.view(), 1}, total);
  EXPECT_EQ(read(total), 700);
}

TEST(AnyDriver, ALongLoopIsRightOrAnError) {
  const Tensor index(DType::i32, {100000}, kVulkan);
  copy(number(0), index);
  const Tensor total = number(0);
  scatter(total, 0, index, 1, total, Reduce::sum);
  try {
    const float sum = read(total);
    EXPECT_EQ(sum, 100000);
  } catch (const NotImplementedError& error) {
    EXPECT_NE(std::string(error.what()).find("long loop"), std::string::npos);
  }
}

TEST(AnyDriver, TheCacheSurvivesDamageAndNoPlaceToWrite) {
  const std::string before = std::getenv("XDG_CACHE_HOME");
  const std::filesystem::path folder = testing::TempDir() + "tilewright-cache-test";
  std::filesystem::remove_all(folder);
  const std::array<std::uint8_t, 2> id{1, 2};
  setenv("XDG_CACHE_HOME", folder.c_str(), 1);
  const vulkan::CacheFile file(id);
  file.write("some\ndata");
  EXPECT_EQ(file.read(), "some\ndata");
  const auto path = std::filesystem::directory_iterator(folder / "tilewright")->path();
  std::ofstream(path, std::ios::app) << "damage";
  EXPECT_EQ(file.read(), "");

  setenv("XDG_CACHE_HOME", path.c_str(), 1);  // A file, where a folder should be.
  const vulkan::CacheFile unwritable(id);
  unwritable.write("data");
  EXPECT_EQ(unwritable.read(), "");
  setenv("XDG_CACHE_HOME", before.c_str(), 1);
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace tilewright
