// Types an expression for the inputs of one call, and plans a pass over memory for each shape.

#include "ops/elementwise/plans.hpp"

#include "ops/elementwise/program_builder.hpp"
#include "ops/planner.hpp"

namespace tilewright {
namespace {

static_assert(kMaxFusedTensors <= kMaxLoopOperands);

// An elementwise problem with all that it points to.
struct Pass : ElementwiseProblem {
  std::vector<TensorView> views{};
  std::array<const TensorView*, kMaxFusedTensors> pointers{};
  std::vector<Instruction> instructions{};
  std::array<std::int16_t, kMaxFusedTensors> roots{};  // The results, then any functor's arguments.
};

// A pass's loads name the inputs of the call. Here they come to name its own tensors.
Pass& add_pass(Planner& plan, std::span<const Result* const> outputs,
               std::span<const Operand> inputs, ProgramBuilder& builder,
               std::span<const std::int16_t> roots) {
  auto& step = plan.add(&Backend::elementwise, Pass{{outputs[0]->view.sizes, {}, {}, {}}});
  Pass& pass = step.problem;
  std::ranges::copy(roots, pass.roots.begin());
  const std::span<Instruction> program = builder.finish({pass.roots.data(), roots.size()});
  pass.instructions.assign(program.begin(), program.end());

  pass.views.reserve(outputs.size() + inputs.size());  // The step points into it.
  for (const Result* output : outputs) step.writes(*output, pass.views.emplace_back(output->view));
  std::array<std::int16_t, kMaxFusedTensors> places{};
  for (Instruction& instruction : pass.instructions) {
    if (instruction.kind != Instruction::Kind::load) continue;
    const int input = instruction.arguments[0];
    if (places[input] == 0) {
      places[input] = static_cast<std::int16_t>(pass.views.size());
      step.reads_in_place("an operand",
                          pass.views.emplace_back(std::get<TensorView>(inputs[input])), input);
    }
    instruction.arguments[0] = places[input];
  }
  for (std::size_t i = 0; i < pass.views.size(); ++i) pass.pointers[i] = &pass.views[i];
  pass.tensors = {pass.pointers.data(), pass.views.size()};
  pass.program = pass.instructions;
  pass.results = std::span(pass.roots).first(outputs.size());
  return pass;
}

class Evaluation {
 public:
  Evaluation(Planner& plan, const ElementwiseCall& call)
      : plan_(plan), call_(call), graph_(call.expression.graph()), builder_(plan) {
    for (std::size_t i = 0; i < graph_.nodes.size(); ++i) values_[i] = evaluate(graph_.nodes[i]);
    if (tensor_count_ == 0) plan.fail<TypeError>("expected at least one tensor, got only numbers");
    if (call.outputs.size() != graph_.outputs.size()) {
      plan.fail("expected ", graph_.outputs.size(), " outputs, got ", call.outputs.size());
    }
  }

  void add_passes() {
    for (std::size_t i = 0; i < call_.outputs.size(); ++i) declare(i);
    const std::span<const Result> results = plan_.results();
    const auto sizes_of = [](const Result& result) -> const Dims& { return result.view.sizes; };
    for (const Result& result : results) {
      const Dims& sizes = result.view.sizes;
      if (element_count(sizes) == 0 || &*std::ranges::find(results, sizes, sizes_of) != &result) {
        continue;
      }
      // Finishing a program uses its builder up.
      if (std::ranges::count(results, sizes, sizes_of) == std::ssize(results)) {
        return add_pass_of(sizes, results, builder_);
      }
      add_pass_of(sizes, results, *std::make_unique<ProgramBuilder>(builder_));
    }
  }

 private:
  struct Typed {
    Value value;
    std::uint32_t inputs;  // A bit for each tensor input that the value depends on.
  };

  Typed load(int number) {
    if (number >= std::ssize(call_.inputs)) {
      plan_.fail<TypeError>("expected at least ", number + 1, " inputs, got ", call_.inputs.size());
    }
    const Operand& input = call_.inputs[number];
    if (const auto* scalar = std::get_if<Scalar>(&input)) return {builder_.constant(*scalar), 0};
    const auto* tensor = &std::get<TensorView>(input);
    if (std::count(tensors_, tensors_ + tensor_count_, tensor) == 0) {
      if (tensor_count_ + graph_.outputs.size() == kMaxFusedTensors) {
        plan_.fail("expected at most ", kMaxFusedTensors, " inputs and outputs, got more");
      }
      plan_.input("an operand", *tensor);
      tensors_[tensor_count_++] = tensor;
    }
    return {builder_.load(number, *tensor), 1U << number};
  }

  Typed evaluate(const GraphNode& node) {
    using Kind = GraphNode::Kind;
    if (node.kind == Kind::constant) return {builder_.constant(node.constant), 0};
    if (node.kind == Kind::input) return load(node.arguments[0]);
    const std::size_t arity = arity_of(node);
    Value arguments[3];
    std::uint32_t inputs = 0;
    for (std::size_t i = 0; i < arity; ++i) {
      arguments[i] = values_[node.arguments[i]].value;
      inputs |= values_[node.arguments[i]].inputs;
    }
    if (node.kind == Kind::cast) return {builder_.cast(arguments[0], node.dtype), inputs};
    if (node.kind == Kind::apply) return {builder_.apply(node.op, {arguments, arity}), inputs};
    const ValueType type = type_of_scale(node);
    const Value wide = scale(node, type.dtype);
    const Value held = is_floating(type.dtype) ? wide : builder_.cast(wide, type.dtype);
    return {{held.instruction, type}, inputs};
  }

  // A bias of zero is left out.
  bool has_bias(const GraphNode& scale) const {
    const GraphNode& bias = graph_.nodes[scale.arguments[2]];
    if (bias.kind == GraphNode::Kind::constant) return bias.constant.real() != 0;
    if (bias.kind != GraphNode::Kind::input) return true;
    const auto* number = std::get_if<Scalar>(&call_.inputs[bias.arguments[0]]);
    return number == nullptr || number->real() != 0;
  }

  Value argument(const GraphNode& node, int which) const {
    return values_[node.arguments[which]].value;
  }

  ValueType type_of_scale(const GraphNode& node) const {
    const ValueType product = promote(argument(node, 0).type, argument(node, 1).type);
    return has_bias(node) ? promote(product, argument(node, 2).type) : product;
  }

  // Integers are widened first, so that the product neither wraps nor loses digits that are stored.
  Value scale(const GraphNode& node, DType stored) {
    const Value x = argument(node, 0);
    const DType natural = type_of_scale(node).dtype;
    DType wide = is_floating(natural) ? compute_type(natural) : DType::i64;
    const bool has_fractions_between =
        is_floating(natural) && !is_floating(x.type.dtype) && !is_floating(stored);
    if (stored == DType::f64 || has_fractions_between) wide = DType::f64;
    Value widened = builder_.cast(x, wide);
    widened.type.strength = Strength::tensor;  // No other operand narrows it again.
    const Value product = builder_.apply(Op::mul, std::array{widened, argument(node, 1)});
    if (!has_bias(node)) return product;
    return builder_.apply(Op::add, std::array{product, argument(node, 2)});
  }

  Shape shape_of(std::uint32_t inputs) const {
    Shape shape;
    for (; inputs != 0; inputs &= inputs - 1) {
      const auto& tensor = std::get<TensorView>(call_.inputs[std::countr_zero(inputs)]);
      if (tensor.sizes == shape.sizes()) continue;
      const auto wider = shape.broadcast_with(tensor);
      if (!wider) plan_.fail("operands must broadcast, got ", shape.sizes(), " and ", tensor.sizes);
      shape = *wider;
    }
    return shape;
  }

  void declare(std::size_t output) {
    const GraphNode& node = graph_.nodes[graph_.outputs[output]];
    const auto [value, inputs] = values_[graph_.outputs[output]];
    const bool is_plain_float =
        value.type.strength == Strength::number && is_floating(value.type.dtype);
    const DType natural = is_plain_float ? DType::f32 : value.type.dtype;
    const Destination& destination = call_.outputs[output];
    const auto* given = std::get_if<TensorView>(&destination);
    const auto* chosen = std::get_if<DType>(&destination);
    const DType dtype = given != nullptr ? given->dtype : chosen != nullptr ? *chosen : natural;
    plan_.result("out", given != nullptr ? Out(*given) : std::nullopt, dtype, shape_of(inputs),
                 {tensors_, tensor_count_});
    // scale converts as copy does.
    const bool converts = node.kind == GraphNode::Kind::scale;
    if (is_quantized(dtype) || (!converts && kind_of(dtype) < kind_of(natural))) {
      plan_.fail<TypeError>("out must be able to hold ", natural, ", got ", dtype);
    }
    stored_[output] = builder_.result(converts ? scale(node, dtype) : value, dtype);
  }

  void add_pass_of(const Dims& sizes, std::span<const Result> results, ProgramBuilder& builder) {
    const Result* outputs[kMaxFusedTensors];
    std::int16_t roots[kMaxFusedTensors];
    std::size_t count = 0;
    for (const Result& result : results) {
      if (result.view.sizes != sizes) continue;
      outputs[count] = &result;
      roots[count++] = stored_[result.number];
    }
    add_pass(plan_, {outputs, count}, call_.inputs, builder, {roots, count});
  }

  Planner& plan_;
  const ElementwiseCall& call_;
  const Fused::Graph& graph_;
  ProgramBuilder builder_;
  std::size_t tensor_count_ = 0;
  const TensorView* tensors_[kMaxFusedTensors];
  std::int16_t stored_[kMaxFusedTensors];
  Typed values_[kMaxGraphNodes];
};

}  // namespace

Plan plan_elementwise(const ElementwiseCall& call, const Context& context) {
  return Planner::make(call.op, context,
                       [&](Planner& plan) { Evaluation(plan, call).add_passes(); });
}

void detail::map_strips(const StripFunctor& functor, std::span<const TensorView> inputs,
                        const TensorView& out, Context& context) {
  const auto describe = [&](Planner& plan) {
    if (inputs.size() >= kMaxFusedTensors) {
      plan.fail("expected at most ", kMaxFusedTensors - 1, " inputs, got ", inputs.size());
    }
    const Result result = plan.result_like("out", out, out);
    if (out.device != Device{}) {
      plan.fail<NotImplementedError>("functors run on the CPU, got ", out.device);
    }
    ProgramBuilder builder(plan);
    std::vector<std::int16_t> roots(1);
    for (int i = 0; i < std::ssize(inputs); ++i) {
      plan.broadcast("an input", inputs[i], out.sizes);
      roots.push_back(builder.cast(builder.load(i, inputs[i]), functor.dtype).instruction);
    }
    roots[0] = builder.call_functor(functor.dtype).instruction;
    if (element_count(out.sizes) == 0) return;
    const std::vector<Operand> operands(inputs.begin(), inputs.end());
    Pass& pass = add_pass(plan, std::array{&result}, operands, builder, roots);
    pass.functor = &functor;
    pass.functor_arguments = std::span(pass.roots).subspan(1, inputs.size());
  };
  Planner::make("map", context, describe).run(context);
}

}  // namespace tilewright
