// ldmatrix and mma.m16n8k16, as operations on what a warp's lanes bring.
#pragma once

#include <cstdint>

#include "scheduler.hpp"

namespace emulator {

struct MatrixLoad {
  std::uint32_t* to;
  const std::uint16_t* row;
};

struct Fragments {
  float* c;
  const std::uint32_t* a;
  std::uint32_t b[2];
};

void load_straight(const Lanes& lanes);
void load_transposed(const Lanes& lanes);
void multiply_f16(const Lanes& lanes);
void multiply_bf16(const Lanes& lanes);

}  // namespace emulator
