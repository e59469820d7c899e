#include "core/view.hpp"

#include "core/half.hpp"
#include "support.hpp"

namespace tilewright {
namespace {

TEST(View, BroadcastsAsNumPyDoes) {
  EXPECT_EQ(broadcast_shapes({3, 1, 5}, {4, 1}), (Dims{3, 4, 5}));
  EXPECT_EQ(broadcast_shapes({0}, {1}), (Dims{0}));
  EXPECT_FALSE(broadcast_shapes({3}, {4}));
  EXPECT_FALSE(broadcasts_to({1, 3}, {3}));
}

TEST(View, FindsOverlap) {
  std::array<float, 12> data{};
  const TensorView whole = view(data.data(), {3, 4});
  EXPECT_FALSE(may_overlap(slice(whole, 0, 0, 1), slice(whole, 0, 1, 2)));
  EXPECT_TRUE(may_overlap(slice(whole, 0, 0, 2), slice(whole, 0, 2, 2, -1)));
  EXPECT_FALSE(may_overlap(slice(whole, 1, 0, 2), slice(whole, 1, 2, 2)));
  EXPECT_TRUE(may_overlap(slice(whole, 1, 0, 3), slice(whole, 1, 2, 2)));
  EXPECT_FALSE(may_overlap_itself(transpose(slice(whole, 1, 3, 2, -2), 0, 1)));
  EXPECT_TRUE(may_overlap_itself(broadcast_to(whole, {2, 3, 4})));
  EXPECT_TRUE(may_overlap_itself(view(data.data(), DType::f32, {3, 4}, {3, 1})));
}

TEST(View, RefusesANinthDimension) {
  EXPECT_TRUE(throws<ValueError>("at most 8", [] { return Dims{1, 1, 1, 1, 1, 1, 1, 1, 1}; }));
}

TEST(Device, NamesRoundTrip) {
  for (const char* name : {"cpu", "cuda:0", "vulkan:12"})
    EXPECT_EQ(name_of(parse_device(name)), name);
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cuda:1x"}) {
    EXPECT_TRUE(throws<ValueError>("expected cpu", [&] { parse_device(name); }));
  }
}

TEST(Half, EveryValueSurvivesFloat32) {
  for (int bits = 0; bits < 65536; ++bits) {
    const auto half = std::bit_cast<Float16>(static_cast<std::uint16_t>(bits));
    const auto value = static_cast<float>(half);
    ASSERT_EQ(std::isnan(value), (bits & 0x7fff) > 0x7c00);
    ASSERT_TRUE(std::isnan(value) || Float16(value).bits == bits);
  }
  EXPECT_EQ(static_cast<float>(Float16(65519.0F)), 65504.0F);
  EXPECT_EQ(static_cast<float>(Float16(65520.0F)), kInfinity);
  EXPECT_EQ(Float16(0x1p-24F).bits, 1);
  EXPECT_EQ(Float16(0x1p-25F).bits, 0);
  EXPECT_EQ(static_cast<float>(BFloat16(257.0F)), 256.0F);
  EXPECT_EQ(static_cast<float>(BFloat16(259.0F)), 260.0F);
}

}  // namespace
}  // namespace tilewright
