#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "conformance/random.hpp"
#include "core/view.hpp"
#include "reference/tensor_access.hpp"
#include "tilewright/context.hpp"

namespace tilewright::conformance {

using reference::Number;

enum class Layout : std::uint8_t {
  contiguous,
  permuted,  // Dense, with the axes in a random order.
  padded,    // Gaps after every axis but the last, so rows are only element-aligned.
  stepped,   // Gaps between elements.
  reversed,  // Some strides negative.
  mixed,     // All of those.
};

Layout random_layout(Random& random);

// A tensor that touches an inaccessible page at one end. All bytes start as 0xff, which is NaN in
// every float format: an output that is not written, or a gap that is read, shows in the result.
// Copies share the memory. On a GPU the same bytes, less the guard pages, exist twice.
class GuardedTensor {
 public:
  GuardedTensor(DType dtype, const Dims& sizes, Layout layout, Random& random, Device device);

  const TensorView& view() const { return view_; }
  operator const TensorView&() const { return view_; }

  const GuardedTensor& fill(const std::function<Number(const Dims&)>& value_at) const;

  // All bytes between the guard pages, gaps and margins included.
  std::vector<std::byte> snapshot() const;
  void restore(const std::vector<std::byte>& snapshot) const;

  // Whether all bytes but the elements of `written`, a view into this tensor, are as they were.
  bool is_intact_outside(const TensorView& written, std::vector<std::byte> before) const;

  // These copy between the host and the GPU, and do nothing for the CPU.
  static void upload_all(Context& context);
  void download(Context& context) const;

 private:
  struct Memory;
  std::shared_ptr<Memory> memory_;
  std::byte* usable_ = nullptr;
  int64_t usable_bytes_ = 0;
  TensorView view_;
};

}  // namespace tilewright::conformance
