// The host's version of src/cuda/tile/ptx.cuh. layouts_test.cpp checks it against CuTe.
#pragma once

#include <cuda_runtime.h>

#include "core/half.hpp"
#include "tensor_cores.hpp"

#define TW_DEVICE inline
#define TW_OUT_OF_LINE inline
#define TW_UNROLL
#define TW_ROLLED

namespace tilewright::cuda {

using emulator::shared_memory;
using std::uint32_t;

inline uint4 load_16(std::uint64_t address) { return *std::bit_cast<const uint4*>(address); }
inline void store_16(std::uint64_t address, uint4 value) {
  *std::bit_cast<uint4*>(address) = value;
}

inline void copy_async(void* to, const void* from, int bytes) {
  emulator::start_copy(to, from, bytes);
}
inline void wait_for_copies() { emulator::finish_copies(); }

template <bool Transposed>
void load_matrices(uint32_t (&to)[4], const void* row) {
  emulator::MatrixLoad own{to, static_cast<const std::uint16_t*>(row)};
  emulator::sync_warp(&own, Transposed ? emulator::load_transposed : emulator::load_straight);
}

template <class Half>
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::Fragments own{c, a, {b0, b1}};
  emulator::sync_warp(
      &own, std::is_same_v<Half, Float16> ? emulator::multiply_f16 : emulator::multiply_bf16);
}

template <class Half>
uint32_t pack_pair(float low, float high) {
  return Half(low).bits | uint32_t{Half(high).bits} << 16;
}

template <class Half>
float unpack_low(uint32_t bits) {
  return static_cast<float>(std::bit_cast<Half>(static_cast<std::uint16_t>(bits)));
}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace tilewright::cuda
