#include "ops/elementwise/call.hpp"

namespace tilewright {

static_assert(kMaxFusedTensors <= kMaxLoopOperands);

ElementwiseCall::ElementwiseCall(std::string_view op, std::span<const GraphNode> nodes,
                                 std::span<const int> outputs, std::span<const Operand> inputs)
    : check_(op), outputs_(outputs), builder_(check_) {
  for (std::size_t i = 0; i < nodes.size(); ++i) values_[i] = evaluate(nodes[i], inputs);
  if (tensor_count_ == 0) check_.fail<TypeError>("expected at least one tensor, got only numbers");
}

ElementwiseCall::Typed ElementwiseCall::evaluate(const GraphNode& node,
                                                 std::span<const Operand> inputs) {
  if (node.kind == GraphNode::Kind::constant) return {builder_.constant(node.constant), 0};
  if (node.kind == GraphNode::Kind::input) {
    if (node.arguments[0] >= std::ssize(inputs)) {
      check_.fail<TypeError>("expected at least ", node.arguments[0] + 1, " inputs, got ",
                             inputs.size());
    }
    const Operand& input = inputs[node.arguments[0]];
    if (const auto* number = std::get_if<Scalar>(&input)) return {builder_.constant(*number), 0};
    const auto* tensor = &std::get<TensorView>(input);
    const auto index = std::find(tensors_, tensors_ + tensor_count_, tensor) - tensors_;
    if (index == static_cast<int64_t>(tensor_count_)) {
      if (tensor_count_ + outputs_.size() == kMaxFusedTensors) {
        check_.fail("expected at most ", kMaxFusedTensors, " inputs and outputs, got more");
      }
      check_.input("an operand", *tensor);
      tensors_[tensor_count_++] = tensor;
    }
    return {builder_.load(static_cast<int>(index), *tensor), 1U << index};
  }
  const bool is_cast = node.kind == GraphNode::Kind::cast;
  const std::size_t arity = is_cast ? 1 : arity_of(node.op);
  Value arguments[3];
  std::uint32_t tensors = 0;
  for (std::size_t i = 0; i < arity; ++i) {
    arguments[i] = values_[node.arguments[i]].value;
    tensors |= values_[node.arguments[i]].tensors;
  }
  return {is_cast ? builder_.cast(arguments[0], node.dtype)
                  : builder_.apply(node.op, {arguments, arity}),
          tensors};
}

TensorSpec ElementwiseCall::result(std::size_t output) const {
  const auto [value, tensors] = values_[outputs_[output]];
  const bool is_plain_float =
      value.type.strength == Strength::number && is_floating(value.type.dtype);
  TensorSpec spec{is_plain_float ? DType::f32 : value.type.dtype, {}};
  for (std::size_t i = 0; i < tensor_count_; ++i) {
    if ((tensors >> i & 1U) == 0) continue;
    const auto sizes = broadcast_shapes(spec.sizes, tensors_[i]->sizes);
    if (!sizes)
      check_.fail("operands must broadcast, got ", spec.sizes, " and ", tensors_[i]->sizes);
    spec.sizes = *sizes;
  }
  return spec;
}

Dims ElementwiseCall::strides_for(const Dims& shape) const {
  check_.shape("the result", shape);
  return strides_like(shape, {tensors_, tensor_count_});
}

void ElementwiseCall::run(std::span<const TensorView> outputs, Context& context, bool any_dtype) {
  if (outputs.size() != outputs_.size()) {
    check_.fail("expected ", outputs_.size(), " outputs, got ", outputs.size());
  }
  bool has_one_shape = true;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const TensorSpec spec = result(i);
    check_.output("out", outputs[i], outputs[i].dtype, spec.sizes);
    if (!any_dtype && kind_of(outputs[i].dtype) < kind_of(spec.dtype)) {
      check_.fail<TypeError>("out must be able to hold ", spec.dtype, ", got ", outputs[i].dtype);
    }
    for (const TensorView& earlier : outputs.first(i)) {
      if (may_overlap(earlier, outputs[i])) check_.fail("outputs must not overlap one another");
    }
    has_one_shape = has_one_shape && spec.sizes == outputs[0].sizes;
  }
  if (has_one_shape) return run_pass(outputs[0].sizes, outputs, builder_, context);

  // Each shape takes a pass of its own, so none may overwrite what another will read.
  for (const TensorView& output : outputs) {
    for (const TensorView* input : std::span(tensors_, tensor_count_)) {
      if (may_overlap(output, *input)) {
        check_.fail("outputs of different shapes must not overlap the inputs");
      }
    }
  }
  for (const TensorView& output : outputs) {
    if (&*std::ranges::find(outputs, output.sizes, &TensorView::sizes) != &output) continue;
    ProgramBuilder builder = builder_;
    run_pass(output.sizes, outputs, builder, context);
  }
}

void ElementwiseCall::run_pass(const Dims& shape, std::span<const TensorView> outputs,
                               ProgramBuilder& builder, Context& context) const {
  const TensorView* tensors[kMaxFusedTensors];
  std::int16_t results[kMaxFusedTensors];
  std::size_t count = 0;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].sizes != shape) continue;
    results[count] = builder.result(values_[outputs_[i]].value, outputs[i].dtype);
    tensors[count++] = &outputs[i];
  }
  const std::span stored(results, count);
  const std::span<Instruction> program = builder.finish(stored);

  // Loads are renumbered to follow the outputs, leaving out the inputs of other passes.
  for (Instruction& instruction : program) {
    if (instruction.kind != Instruction::Kind::load) continue;
    const TensorView* input = tensors_[instruction.arguments[0]];
    const std::size_t index = std::find(tensors + stored.size(), tensors + count, input) - tensors;
    if (index == count) tensors[count++] = input;
    instruction.arguments[0] = static_cast<std::int16_t>(index);
  }
  ElementwiseProblem problem{shape, {tensors, count}, program, stored};
  const Backend& backend = check_.backend();
  if (element_count(shape) == 0) return;
  find_overlap(problem);
  backend.elementwise.run(problem, context);
}

void find_overlap(ElementwiseProblem& problem) {
  for (const TensorView* output : problem.tensors.first(problem.results.size())) {
    for (const TensorView* input : problem.tensors.subspan(problem.results.size())) {
      if (!may_overlap(*output, *input)) continue;
      const bool is_same = same_elements(*output, broadcast_to(*input, problem.shape));
      (is_same ? problem.in_place : problem.overlaps_otherwise) = true;
    }
  }
}

}  // namespace tilewright
