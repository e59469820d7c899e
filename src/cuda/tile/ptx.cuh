// All of the inline PTX. The tests replace this file with one that runs on the host.
#pragma once

#include <cuda_runtime.h>

#include "core/half.hpp"

#define TW_DEVICE __device__ __forceinline__
#define TW_OUT_OF_LINE inline __device__ __noinline__
#define TW_UNROLL _Pragma("unroll")
#define TW_ROLLED _Pragma("unroll 1")

namespace tilewright::cuda {

using std::uint32_t;

TW_DEVICE std::byte* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<std::byte*>(dynamic_shared);
}

TW_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Left to itself, nvcc may split these, and cannot tell that a computed address is a global one.
TW_DEVICE uint4 load_16(std::uint64_t address) {
  uint4 value;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address)
               : "memory");
  return value;
}

TW_DEVICE void store_16(std::uint64_t address, uint4 value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

// Starts a copy of 16 bytes to shared memory, of which those past `bytes` are zeros.
TW_DEVICE void copy_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(bytes)
               : "memory");
}

// Waits for this thread's copies.
TW_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four 8×8 matrices of 16-bit values. Lane l names row l % 8 of matrix l / 8.
template <bool Transposed>
TW_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// c [16×8] += a [16×16] · b [16×8], on the tensor cores.
template <class Half>
TW_DEVICE void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define TW_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Half, Float16>) {
    TW_MMA("f16");
  } else {
    TW_MMA("bf16");
  }
#undef TW_MMA
}

// Rounds two values to nearest even. `low` is the one at the lower address.
template <class Half>
TW_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Half, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The value in the low 16 bits.
template <class Half>
TW_DEVICE float unpack_low(uint32_t bits) {
  if constexpr (std::is_same_v<Half, Float16>) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<std::uint16_t>(bits)));
    return value;
  } else {
    return __uint_as_float(bits << 16);
  }
}

// Within 2 units in the last place, and zero rather than a subnormal.
TW_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace tilewright::cuda
