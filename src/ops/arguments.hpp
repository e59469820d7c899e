#pragma once

#include <optional>
#include <string_view>

#include "core/element.hpp"
#include "core/text.hpp"
#include "core/view.hpp"
#include "ops/refusal.hpp"

namespace tilewright {

enum class Quantized : bool { refused, allowed };

// For a view that is not empty.
inline bool is_addressable(const TensorView& view) {
  const auto address = reinterpret_cast<std::intptr_t>(view.storage);
  return address != 0 && (address & (alignment_of(view.dtype) - 1)) == 0;
}

// Says why not.
Refusal refuse_address(std::string_view op, std::string_view name, const TensorView& view);

// Checks the layouts of one call's tensors. Every error names the op and the argument.
class Arguments {
 public:
  explicit Arguments(std::string_view op, Quantized quantized = Quantized::refused)
      : op_(op), quantized_(quantized) {}

  // Checks that a view is well formed and on the same device as those before it.
  void input(std::string_view name, const TensorView& view);

  // As input(), and that it has this dtype and shape and can be written.
  void output(std::string_view name, const TensorView& view, DType dtype, const Dims& sizes);

  // Checks that a shape's byte count fits in 64 bits with room to spare.
  void shape(std::string_view name, const Dims& sizes) const;

  void floating(std::string_view name, const TensorView& view) const;
  void narrow_or_quantized(std::string_view name, const TensorView& view) const;
  void index_dtype(std::string_view name, const TensorView& view) const;
  void dtype(std::string_view name, const TensorView& view, DType expected) const;
  void sizes(std::string_view name, const TensorView& view, const Dims& expected) const;

  // The axis that `dim` names, counting from the end if it is negative.
  int axis(int64_t dim, int rank) const;

  // Checks an input and returns it broadcast to `sizes`.
  TensorView broadcast(std::string_view name, const TensorView& view, const Dims& sizes);

  template <class ErrorType = ValueError, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    tilewright::fail<ErrorType>(op_, parts...);
  }

  std::string_view op() const { return op_; }
  Device device() const { return device_.value_or(Device{}); }

 private:
  std::string_view op_;
  Quantized quantized_;
  std::optional<Device> device_;
};

}  // namespace tilewright
