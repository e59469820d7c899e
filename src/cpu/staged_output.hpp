#pragma once

#include "core/view.hpp"
#include "core/workspace.hpp"

namespace tilewright::cpu {

// A temporary that stands in for an output which overlaps an input, so that all is read first.
class StagedOutput {
 public:
  StagedOutput(const TensorView& output, Context& context)
      : output_(output),
        scratch_(context, element_count(output.sizes) * size_of(output.dtype)),
        view_(tilewright::view(scratch_.data(), output.dtype, output.sizes)) {}

  const TensorView& view() const { return view_; }

  // Copies the temporary to the output.
  void commit() const {
    const int64_t size = size_of(view_.dtype);
    for (int64_t i = 0; i < element_count(view_.sizes); ++i) {
      std::copy_n(scratch_.data() + i * size, size, address_of(output_, unravel(i, view_.sizes)));
    }
  }

 private:
  const TensorView& output_;
  Scratch scratch_;
  TensorView view_;
};

}  // namespace tilewright::cpu
