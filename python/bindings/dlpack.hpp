// The parts of DLPack's binary interface (version 1) that nanobind does not declare.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

#include "tilewright/dtype.hpp"

namespace tilewright::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;

inline constexpr int kCpu = 1;
inline constexpr int kCuda = 2;
inline constexpr int kPinnedHost = 3;
inline constexpr int kVulkan = 7;
inline constexpr int kCudaManaged = 13;
inline constexpr std::uint64_t kReadOnly = 1;
inline constexpr std::uint64_t kCopied = 2;

struct VersionedTensor {
  std::uint32_t major, minor;
  void* manager;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

// The C exchange table, up to the one function that is used: it describes a tensor in place.
struct ExchangeTable {
  std::uint32_t major, minor;
  void* previous;
  void* allocate;
  void* export_managed;
  void* import_managed;
  int (*describe)(void* object, Tensor* out);
};

constexpr nanobind::dlpack::dtype encode(DType dtype) {
  using Code = nanobind::dlpack::dtype_code;
  Code code = is_floating(dtype) ? Code::Float : Code::Int;
  if (dtype == DType::bf16) code = Code::Bfloat;
  if (dtype == DType::u8) code = Code::UInt;
  if (dtype == DType::boolean) code = Code::Bool;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

}  // namespace tilewright::python::dlpack
