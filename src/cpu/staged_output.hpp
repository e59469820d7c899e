#pragma once

#include "core/loop_nest.hpp"
#include "core/workspace.hpp"
#include "tilewright/copy.hpp"

namespace tilewright::cpu {

// A temporary that stands in for an output which overlaps an input, so that all is read first.
class StagedOutput {
 public:
  StagedOutput(const TensorView& output, Context& context)
      : output_(output),
        context_(context),
        scratch_(context, element_count(output.sizes) * size_of(output.dtype)),
        view_(tilewright::view(scratch_.data(), output.dtype, output.sizes,
                               strides_like(output.sizes, std::array{&output}))) {}

  const TensorView& view() const { return view_; }

  // Copies the temporary to the output.
  void commit() const { copy(view_, output_, context_); }

 private:
  TensorView output_;
  Context& context_;
  Scratch scratch_;
  TensorView view_;
};

}  // namespace tilewright::cpu
