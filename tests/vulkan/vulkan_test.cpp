#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "conformance/conformance.hpp"
#include "core/view.hpp"
#include "support.hpp"
#include "tilewright/tilewright.hpp"
#include "vulkan/cache_file.hpp"
#include "vulkan/device.hpp"
#include "vulkan/memory_types.hpp"
#include "vulkan/settings.hpp"
#include "vulkan/spirv.hpp"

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
  // The first has more than 128 MiB, and the second more groups than fit in a dispatch.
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

Tensor repeated(float value, const Dims& sizes, DType dtype = DType::f32) {
  Tensor tensor(dtype, sizes, kVulkan);
  copy(number(value), tensor);
  return tensor;
}

int64_t submissions_for(const std::function<void()>& work) {
  synchronize(kVulkan);
  const int64_t before = vulkan::gpu_at(0).submissions();
  work();
  synchronize(kVulkan);
  return vulkan::gpu_at(0).submissions() - before;
}

// The suite Brief runs with a hundredth of the usual work in a submission.
TEST(Brief, OpsShareASubmissionUntilItIsFull) {
  const Tensor x = repeated(1, {1, 256, 64});
  const Tensor out = repeated(0, {1, 256, 64});
  const auto attend = [&](int calls) {
    return submissions_for([&] {
      for (int i = 0; i < calls; ++i) attention(x, x, x, out);
    });
  };
  EXPECT_EQ(attend(2), 1);
  EXPECT_GE(attend(20), 5);
}

TEST(Brief, ALongDispatchIsCutAndRunsEachGroupOnce) {
  const Tensor x = repeated(1, {1 << 21});
  EXPECT_GE(submissions_for([&] { add({x.view(), 1}, x); }), 5);
  const Tensor host = to(x, Device{});
  EXPECT_EQ(std::count(static_cast<float*>(host.view().storage),
                       static_cast<float*>(host.view().storage) + (1 << 21), 2),
            1 << 21);
}

TEST(Brief, LongRunsOfKeysAreSplitThoughTheDeviceIsFull) {
  const Tensor q = repeated(0, {16, 1, 128});
  const Tensor values = repeated(0, {16000, 128});
  copy(number(8), slice(values, 0, 14000, 2000));
  const TensorView cache = broadcast_to(values, {16, 16000, 128});
  // Unsplit, there would be two waves of 8 groups.
  EXPECT_GE(submissions_for([&] { attention(q, cache, cache, q); }), 8);
  EXPECT_NEAR(read(select(select(select(q, 0, 15), 0, 0), 0, 127)), 1, 1e-5);
}

TEST(Brief, ALongListOfDuplicatesIsCut) {
  const Tensor total = repeated(0, {1});
  const Tensor index = repeated(0, {10000}, DType::i32);
  EXPECT_GE(submissions_for([&] { scatter(total, 0, index, 1, total, Reduce::sum); }), 10);
  EXPECT_EQ(read(total), 10000);
}

// The suite Least runs with every optional feature hidden, and the lowest limits.
TEST(Least, CheckSaysWhatItSkips) {
  const auto report = conformance::run("indexing", {.device = kVulkan, .quick = true});
  EXPECT_TRUE(report.skipped.contains("scatter.ordered.vulkan: the device lacks float64"));
  EXPECT_TRUE(
      report.skipped.contains("scatter.atomic.vulkan: the device lacks atomic sums of floats"));
  EXPECT_EQ(report.failures, std::vector<std::string>{});
}

TEST(Least, WhatIsRefusedWritesNothing) {
  const Tensor out = repeated(7, {1}, DType::f64);
  EXPECT_TRUE(throws<NotImplementedError>("lacks float64", [&] {
    scatter(repeated(1, {1}, DType::f64), 0, repeated(0, {1}, DType::i32), 1, out, Reduce::sum);
  }));
  EXPECT_EQ(*static_cast<double*>(to(out, Device{}).view().storage), 7);
  EXPECT_THROW(Tensor(DType::u8, {(1 << 30) + 1}, kVulkan), std::bad_alloc);
}

template <class Float, class Bits>
void expect_exact_quotients() {
  std::mt19937_64 random;  // NOLINT(bugprone-random-generator-seed)
  constexpr int64_t kCount = 50000;
  std::vector<Float> values(2 * kCount);
  const std::array<Float, 6> edges{0,        -0.0, 1,
                                   INFINITY, NAN,  std::numeric_limits<Float>::denorm_min()};
  for (Float& value : values)
    value = random() % 8 == 0 ? edges[random() % edges.size()]
                              : std::bit_cast<Float>(static_cast<Bits>(random()));
  const Tensor pairs = to(view(values.data(), {2, kCount}), kVulkan);
  div(select(pairs, 0, 0), select(pairs, 0, 1), select(pairs, 0, 0));
  const Tensor host = to(pairs, Device{});
  for (int64_t i = 0; i < kCount; ++i) {
    const Float got = static_cast<Float*>(host.view().storage)[i];
    const Float exact = values[i] / values[kCount + i];
    ASSERT_TRUE(std::isnan(exact) ? std::isnan(got)
                                  : std::bit_cast<Bits>(got) == std::bit_cast<Bits>(exact))
        << values[i] << " / " << values[kCount + i] << " gave " << got;
  }
}

TEST(AnyDriver, DivisionIsCorrectlyRoundedOverTheWholeRange) {
  expect_exact_quotients<float, std::uint32_t>();
  expect_exact_quotients<double, std::uint64_t>();
}

TEST(AnyDriver, AForkedChildGetsAnError) {
  std::optional<Tensor> x = number(1);
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    const bool refuses = throws<Error>("fork", [&] { add({x->view(), 1}, *x); }) &&
                         throws<Error>("fork", [&] { read(*x); }) &&
                         throws<Error>("fork", [] { number(2); });
    x.reset();
    _exit(refuses ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(read(*x), 1);
}

TEST(AnyDriver, TensorsGoToLocalMemoryFirst) {
  using vulkan::Place;
  using Types = std::vector<std::uint32_t>;
  // An integrated GPU with memory set aside for it. The last type needs a feature.
  const Types apu{0x1, 0x6, 0x7, 0xe, 0xc7};
  EXPECT_EQ(rank_memory_types(apu, Place::shared), (Types{2, 0, 3, 1}));
  EXPECT_EQ(rank_memory_types(apu, Place::device), (Types{0, 2}));
  EXPECT_EQ(rank_memory_types(apu, Place::host), (Types{3, 1, 2}));
  EXPECT_EQ(rank_memory_types(Types{0x1, 0x7, 0xf}, Place::shared), (Types{2, 1, 0}));
}

TEST(AnyDriver, ShadersAskToRoundToNearest) {
  const auto code = vulkan::spirv_of("program", {.rounds_to_nearest = 32});
  const std::array<std::uint32_t, 2> mode{4462, 32};  // RoundingModeRTE, and the width.
  EXPECT_FALSE(std::ranges::search(code, mode).empty());
  EXPECT_TRUE(runtime_for("test", kVulkan).arithmetic(0).rounds_to_nearest);
}

TEST(AnyDriver, SettingsThatMeanNothingAreRefused) {
  for (const auto& [name, value] : {std::pair{"TILEWRIGHT_VULKAN_MASK", "float64,float65"},
                                    {"TILEWRIGHT_VULKAN_WORK", "0"},
                                    {"TILEWRIGHT_VULKAN_WORK", "2s"}}) {
    setenv(name, value, 1);
    EXPECT_TRUE(throws<ValueError>(name, vulkan::Settings::read));
    unsetenv(name);
  }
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
