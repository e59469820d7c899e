#include "tensor_cores.hpp"

#include "core/half.hpp"

namespace emulator {
namespace {

// In every 8×8 matrix, lane l holds two neighbours of row l / 4, from column 2·(l % 4).

template <bool Transposed>
void load(const Lanes& lanes) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int row, int column) -> std::uint32_t {
      if (Transposed) std::swap(row, column);
      return static_cast<MatrixLoad*>(lanes[8 * matrix + row])->row[column];
    };
    for (int lane = 0; lane < kWarp; ++lane) {
      static_cast<MatrixLoad*>(lanes[lane])->to[matrix] =
          element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

template <class Half>
void multiply(const Lanes& lanes) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto& own = *static_cast<Fragments*>(lanes[lane]);
    const auto value = [](const std::uint32_t* pairs, int i) {
      return static_cast<float>(
          std::bit_cast<Half>(static_cast<std::uint16_t>(pairs[i / 2] >> i % 2 * 16)));
    };
    for (int i = 0; i < 8; ++i)
      a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] = value(own.a, i);
    for (int i = 0; i < 4; ++i) b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] = value(own.b, i);
  }
  float c[16][8] = {};
  for (int row = 0; row < 16; ++row) {
    for (int step = 0; step < 16; ++step) {
      for (int column = 0; column < 8; ++column) c[row][column] += a[row][step] * b[step][column];
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 4; ++i)
      static_cast<Fragments*>(lanes[lane])->c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace

void load_straight(const Lanes& lanes) { load<false>(lanes); }
void load_transposed(const Lanes& lanes) { load<true>(lanes); }
void multiply_f16(const Lanes& lanes) { multiply<tilewright::Float16>(lanes); }
void multiply_bf16(const Lanes& lanes) { multiply<tilewright::BFloat16>(lanes); }

}  // namespace emulator
