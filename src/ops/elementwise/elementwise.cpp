#include "tilewright/elementwise.hpp"

#include "ops/elementwise/call.hpp"

namespace tilewright {

void apply(Op op, std::span<const Operand> operands, const TensorView& out, Context& context) {
  const SingleOpGraph graph(op, operands.size());
  ElementwiseCall(name_of(op), graph.nodes(), graph.outputs(), operands).run({&out, 1}, context);
}

TensorSpec result_of(Op op, std::span<const Operand> operands) {
  const SingleOpGraph graph(op, operands.size());
  return ElementwiseCall(name_of(op), graph.nodes(), graph.outputs(), operands).result(0);
}

const Fused& clamp_expression() {
  static const Fused expression({clamp(Expr::input(0), Expr::input(1), Expr::input(2))});
  return expression;
}

void clamp(const Operand& x, const Operand& low, const Operand& high, const TensorView& out,
           Context& context) {
  const Fused::Graph& graph = clamp_expression().graph();
  const std::array inputs{x, low, high};
  ElementwiseCall("clamp", graph.nodes, graph.outputs, inputs).run({&out, 1}, context);
}

std::vector<TensorSpec> Fused::results(const std::vector<Operand>& inputs) const {
  const ElementwiseCall call("fuse", graph_->nodes, graph_->outputs, inputs);
  std::vector<TensorSpec> specs(graph_->outputs.size());
  for (std::size_t i = 0; i < specs.size(); ++i) specs[i] = call.result(i);
  return specs;
}

void Fused::operator()(const std::vector<Operand>& inputs, const std::vector<TensorView>& outputs,
                       Context& context) const {
  ElementwiseCall("fuse", graph_->nodes, graph_->outputs, inputs).run(outputs, context);
}

void detail::map_strips(const StripFunctor& functor, std::span<const TensorView> inputs,
                        const TensorView& out, Context& context) {
  Arguments check("map");
  if (inputs.size() >= kMaxFusedTensors) {
    check.fail("expected at most ", kMaxFusedTensors - 1, " inputs, got ", inputs.size());
  }
  check.output("out", out, out.dtype, out.sizes);
  if (out.device != Device{})
    check.fail<NotImplementedError>("functors run on the CPU, got ", out.device);
  ProgramBuilder builder(check);
  const TensorView* tensors[kMaxFusedTensors] = {&out};
  std::int16_t roots[kMaxFusedTensors];  // The result, then the functor's arguments.
  const std::size_t count = inputs.size() + 1;
  for (std::size_t i = 1; i < count; ++i) {
    tensors[i] = &inputs[i - 1];
    check.broadcast("an input", *tensors[i], out.sizes);
    roots[i] =
        builder.cast(builder.load(static_cast<int>(i), *tensors[i]), functor.dtype).instruction;
  }
  roots[0] = builder.call_functor(functor.dtype).instruction;
  ElementwiseProblem problem{out.sizes,  {tensors, count}, builder.finish({roots, count}),
                             {roots, 1}, &functor,         {roots + 1, count - 1}};
  if (element_count(out.sizes) == 0) return;
  find_overlap(problem);
  check.backend().elementwise.run(problem, context);
}

}  // namespace tilewright
