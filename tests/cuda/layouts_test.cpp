#include <gtest/gtest.h>

#include "cuda/tile/ptx.cuh"
#include "cute_layouts.hpp"

namespace tilewright::cuda {
namespace {

using namespace cute_says;

template <bool Transposed>
void check_matrix_loads() {
  const std::string fault = emulator::run_grid(1, 32, 0, [] {
    const auto lane = static_cast<int>(threadIdx.x);
    std::uint16_t row[8];
    for (int i = 0; i < 8; ++i) row[i] = place_of_source(lane, i);
    uint32_t loaded[4];
    load_matrices<Transposed>(loaded, row);
    for (int i = 0; i < 8; ++i)
      EXPECT_EQ(loaded[i / 2] >> i % 2 * 16 & 0xffff, place_of_result(Transposed, lane, i));
  });
  EXPECT_EQ(fault, "");
}

TEST(Layouts, MatrixLoadsAreCutes) {
  check_matrix_loads<false>();
  check_matrix_loads<true>();
}

// Small whole numbers with no symmetry.
float element(int place) { return static_cast<float>(place * place % 251 % 17 - 8); }

template <class Half>
void check_product() {
  const std::string fault = emulator::run_grid(1, 32, 0, [] {
    const auto lane = static_cast<int>(threadIdx.x);
    const auto pair = [lane](auto place_in, int i) {
      return pack_pair<Half>(element(place_in(lane, 2 * i)), element(place_in(lane, 2 * i + 1)));
    };
    const uint32_t a[4] = {pair(place_in_a, 0), pair(place_in_a, 1), pair(place_in_a, 2),
                           pair(place_in_a, 3)};
    float c[4] = {};
    multiply_add<Half>(c, a, pair(place_in_b, 0), pair(place_in_b, 1));
    for (int i = 0; i < 4; ++i) {
      const int place = place_in_c(lane, i);
      float expected = 0;
      for (int step = 0; step < 16; ++step)
        expected += element(place % 16 + 16 * step) * element(place / 16 + 8 * step);
      EXPECT_EQ(c[i], expected);
    }
  });
  EXPECT_EQ(fault, "");
}

TEST(Layouts, ProductFragmentsAreCutes) {
  check_product<Float16>();
  check_product<BFloat16>();
}

}  // namespace
}  // namespace tilewright::cuda
