#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "tilewright/dtype.hpp"
#include "tilewright/error.hpp"

namespace tilewright {

inline constexpr int kMaxRank = 8;

/// The sizes or strides of a tensor: up to kMaxRank numbers, held in place.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(values.begin(), values.end()) {}
  Dims(const std::int64_t* first, const std::int64_t* last) {
    for (; first != last; ++first) push_back(*first);
  }

  void push_back(std::int64_t value) {
    if (size_ == kMaxRank) throw ValueError("expected at most 8 dimensions, got more");
    values_[size_++] = value;
  }

  int size() const { return size_; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t* begin() { return values_.data(); }
  std::int64_t* end() { return values_.data() + size_; }

  friend bool operator==(const Dims& a, const Dims& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// Where a tensor lives.
struct Device {
  enum class Kind : std::uint8_t { cpu, cuda, vulkan };
  Kind kind = Kind::cpu;
  int index = 0;

  friend bool operator==(Device, Device) = default;
};

/// "cpu", "cuda:0" and so on.
std::string name_of(Device device);

/// The inverse of name_of. The index may be left out.
Device parse_device(std::string_view name);

/// A tensor in memory that someone else owns. Offset and strides count elements.
struct TensorView {
  void* storage = nullptr;  ///< An address on the device; for Vulkan, within a Tensor's memory.
  std::int64_t offset = 0;
  DType dtype = DType::f32;
  Device device;
  Dims sizes;
  Dims strides;  ///< May be zero or negative.
  bool read_only = false;

  int rank() const { return sizes.size(); }
};

/// The strides of a dense, row-major tensor.
Dims contiguous_strides(const Dims& sizes);

/// A view of host memory with the given strides.
TensorView view(void* data, DType dtype, const Dims& sizes, const Dims& strides);
TensorView view(const void* data, DType dtype, const Dims& sizes, const Dims& strides);

/// A view of dense, row-major host memory.
template <class T>
TensorView view(T* data, DType dtype, const Dims& sizes) {
  return view(data, dtype, sizes, contiguous_strides(sizes));
}

template <class T>
TensorView view(T* data, const Dims& sizes) {
  return view(data, dtype_of<T>(), sizes);
}

}  // namespace tilewright
