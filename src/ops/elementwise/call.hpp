#pragma once

#include "ops/elementwise/graph.hpp"
#include "ops/elementwise/program_builder.hpp"

namespace tilewright {

// One call of an expression, in two steps so that results can be allocated in between.
// It refers to its arguments and allocates nothing.
class ElementwiseCall {
 public:
  // Checks the inputs and finds the type and shape of every result.
  ElementwiseCall(std::string_view op, std::span<const GraphNode> nodes,
                  std::span<const int> outputs, std::span<const Operand> inputs);

  TensorSpec result(std::size_t output) const;

  // Dense strides for a fresh result, in the axis order of the inputs.
  Dims strides_for(const Dims& shape) const;

  // With `any_dtype`, an output may be of a lower kind than its result.
  void run(std::span<const TensorView> outputs, Context& context, bool any_dtype = false);

 private:
  struct Typed {
    Value value;
    std::uint32_t tensors;  // A bit for each tensor input that the value depends on.
  };

  Typed evaluate(const GraphNode& node, std::span<const Operand> inputs);
  void run_pass(const Dims& shape, std::span<const TensorView> outputs, ProgramBuilder& builder,
                Context& context) const;

  Arguments check_;
  std::span<const int> outputs_;
  ProgramBuilder builder_;
  std::size_t tensor_count_ = 0;
  const TensorView* tensors_[kMaxFusedTensors];
  Typed values_[kMaxGraphNodes];
};

// The dtype of x·factor + bias.
DType scale_dtype(DType x, Scalar factor, Scalar bias);

// clamp(x, low, high), for those three inputs.
const Fused& clamp_expression();

// Fills in how the problem's outputs lie against its inputs.
void find_overlap(ElementwiseProblem& problem);

}  // namespace tilewright
