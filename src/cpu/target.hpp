#pragma once

#include <string_view>
#include <vector>

#include "core/arithmetic.hpp"

namespace tilewright {
struct Backend;
}

namespace tilewright::cpu {

// Loops that do nothing but load the hardware. The benchmarks time them to find its ceilings.
struct Probes {
  // These return the operations done; the second is 0 without bfloat16 products.
  double (*multiply_add)(int64_t rounds);
  double (*multiply_add_bf16)(int64_t rounds);
  double (*multiply_add_int8)(int64_t rounds);
  void (*read)(const std::byte* data, int64_t bytes);
  void (*stream)(const std::byte* source, std::byte* destination, int64_t bytes);
};

// One instruction set that the *.simd.cpp files were compiled for.
struct Target {
  std::string_view name;
  int preference;
  bool runs_here;
  void (*add_kernels)(Backend&);
  Probes (*probes)();
};

// Best first.
const std::vector<Target>& active_targets();

}  // namespace tilewright::cpu
