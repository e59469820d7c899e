#include "tilewright/elementwise.hpp"

#include "ops/elementwise/plans.hpp"
#include "tilewright/copy.hpp"

namespace tilewright {
namespace {

void run_into(std::string_view op, const Fused& expression, std::span<const Operand> inputs,
              const TensorView& out, Context& context) {
  const Destination destination = out;
  KeptPlan({op, expression, inputs, {&destination, 1}}, context)->run(context);
}

std::vector<TensorSpec> specs_of(std::string_view op, const Fused& expression,
                                 std::span<const Operand> inputs) {
  const std::vector<Destination> fresh(expression.graph().outputs.size());
  const Plan plan = plan_elementwise({op, expression, inputs, fresh}, default_context());
  std::vector<TensorSpec> specs;
  for (const Result& result : plan.results())
    specs.push_back({result.view.dtype, result.view.sizes});
  return specs;
}

}  // namespace

void apply(Op op, std::span<const Operand> operands, const TensorView& out, Context& context) {
  run_into(name_of(op), expression_of(op, operands.size()), operands, out, context);
}

TensorSpec result_of(Op op, std::span<const Operand> operands) {
  return specs_of(name_of(op), expression_of(op, operands.size()), operands).front();
}

void clamp(const Operand& x, const Operand& low, const Operand& high, const TensorView& out,
           Context& context) {
  run_into("clamp", clamp_expression(), std::array{x, low, high}, out, context);
}

void scale(const TensorView& x, Scalar factor, Scalar bias, const TensorView& out,
           Context& context) {
  run_into("scale", scale_expression(), std::array<Operand, 3>{x, factor, bias}, out, context);
}

std::vector<TensorSpec> Fused::results(const std::vector<Operand>& inputs) const {
  return specs_of("fuse", *this, inputs);
}

void Fused::operator()(const std::vector<Operand>& inputs, const std::vector<TensorView>& outputs,
                       Context& context) const {
  const std::vector<Destination> destinations(outputs.begin(), outputs.end());
  KeptPlan({"fuse", *this, inputs, destinations}, context)->run(context);
}

}  // namespace tilewright
