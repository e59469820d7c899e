#include "call.hpp"
#include "ops/elementwise/call.hpp"
#include "tilewright/copy.hpp"

namespace tilewright::python {
namespace {

std::vector<Operand> to_operands(Call& call, const nb::tuple& arguments) {
  std::vector<Operand> operands;
  operands.reserve(arguments.size());
  for (const nb::handle argument : arguments)
    operands.push_back(call.operand("an operand", argument));
  return operands;
}

Result output_of(Call& call, const ElementwiseCall& elementwise, std::size_t output,
                 nb::handle out) {
  if (!out.is_none()) return call.output(out, {}, {});
  const TensorSpec spec = elementwise.result(output);
  const Dims strides = elementwise.strides_for(spec.sizes);
  return call.output(out, spec.sizes, spec.dtype, &strides);
}

nb::object evaluate_one(std::string_view name, std::span<const GraphNode> nodes,
                        std::span<const int> outputs, const nb::tuple& arguments, nb::handle out) {
  Call call(name);
  const std::vector<Operand> inputs = to_operands(call, arguments);
  ElementwiseCall elementwise(name, nodes, outputs, inputs);
  const Result result = output_of(call, elementwise, 0, out);
  call.run([&](Context& on) { elementwise.run({&result.view, 1}, on); });
  return call.finish(result);
}

// While tilewright.fuse traces a function, ops are given expressions and build larger ones.
bool is_tracing(const nb::tuple& arguments) {
  static const nb::handle type = nb::type<Expr>();
  for (const nb::handle argument : arguments) {
    if (argument.type().is(type)) return true;
  }
  return false;
}

Expr to_expression(nb::handle object) {
  if (nb::isinstance<Expr>(object)) return nb::cast<Expr>(object);
  if (const auto number = to_scalar("fuse", object)) return *number;
  fail<TypeError>("fuse", "the function may use only its arguments and plain numbers, got ",
                  nb::inst_name(object).c_str(), ": pass tensors in as arguments");
}

std::vector<Expr> to_expressions(const nb::tuple& objects, nb::handle out) {
  if (!out.is_none()) fail<TypeError>("fuse", "out belongs to the fused call, not to an op in it");
  std::vector<Expr> expressions;
  for (const nb::handle object : objects) expressions.push_back(to_expression(object));
  return expressions;
}

nb::object call_op(int code, const nb::tuple& arguments, nb::handle out) {
  const auto op = static_cast<Op>(code);
  const SingleOpGraph graph(op, arguments.size());
  if (!is_tracing(arguments)) {
    return evaluate_one(name_of(op), graph.nodes(), graph.outputs(), arguments, out);
  }
  const std::vector<Expr> operands = to_expressions(arguments, out);
  const auto rest = operands.begin() + arity_of(op);
  Expr result(op, {operands.begin(), rest});
  for (auto next = rest; next != operands.end(); ++next) result = Expr(op, {result, *next});
  return nb::cast(result);
}

nb::object call_clamp(const nb::tuple& arguments, nb::handle out) {
  if (is_tracing(arguments)) {
    const std::vector<Expr> operands = to_expressions(arguments, out);
    return nb::cast(clamp(operands.at(0), operands.at(1), operands.at(2)));
  }
  const Fused::Graph& graph = clamp_expression().graph();
  return evaluate_one("clamp", graph.nodes, graph.outputs, arguments, out);
}

nb::object call_fused(const Fused& fused, const nb::tuple& arguments, const nb::tuple& outs) {
  const Fused::Graph& graph = fused.graph();
  if (outs.size() != graph.outputs.size()) {
    fail<ValueError>("fuse", "out must hold ", graph.outputs.size(), " tensors, got ", outs.size());
  }
  Call call("fuse");
  const std::vector<Operand> inputs = to_operands(call, arguments);
  ElementwiseCall elementwise("fuse", graph.nodes, graph.outputs, inputs);
  std::vector<Result> results;
  std::vector<TensorView> views(outs.size());
  for (std::size_t i = 0; i < outs.size(); ++i) {
    views[i] = results.emplace_back(output_of(call, elementwise, i, outs[i])).view;
  }
  call.run([&](Context& on) { elementwise.run(views, on); });
  nb::list objects;
  for (const Result& result : results) objects.append(call.finish(result));
  return nb::tuple(objects);
}

// Each input is a number, or a tensor's (dtype, rank).
nb::list result_dtypes(const Fused& fused, const nb::tuple& inputs) {
  static constexpr double kStandIn = 0;
  std::vector<Operand> operands;
  for (const nb::handle input : inputs) {
    if (const auto number = to_scalar("fuse", input)) {
      operands.emplace_back(*number);
      continue;
    }
    Dims ones;
    while (ones.size() < nb::cast<int>(input[1])) ones.push_back(1);
    operands.emplace_back(view(&kStandIn, static_cast<DType>(nb::cast<int>(input[0])), ones));
  }
  nb::list names;
  for (const TensorSpec& result : fused.results(operands)) names.append(name_of(result.dtype));
  return names;
}

// The nodes as [kind or op, arguments...], and the numbers of the outputs.
nb::tuple describe(const Fused& fused) {
  nb::list nodes;
  for (const GraphNode& node : fused.graph().nodes) {
    const int a = node.arguments[0];
    const Scalar& number = node.constant;
    if (node.kind == GraphNode::Kind::input) {
      nodes.append(nb::make_tuple("input", a));
    } else if (node.kind == GraphNode::Kind::cast) {
      nodes.append(nb::make_tuple("cast", a, name_of(node.dtype)));
    } else if (node.kind == GraphNode::Kind::apply) {
      nb::list call;
      call.append(name_of(node.op));
      for (int i = 0; i < arity_of(node.op); ++i) call.append(node.arguments[i]);
      nodes.append(call);
    } else if (is_floating(number.dtype())) {
      nodes.append(nb::make_tuple("constant", number.real()));
    } else {
      const bool is_bool = number.dtype() == DType::boolean;
      nodes.append(nb::make_tuple(
          "constant", is_bool ? nb::cast(number.integer() != 0) : nb::cast(number.integer())));
    }
  }
  return nb::make_tuple(nodes, fused.graph().outputs);
}

// The shape that holds a tensor's values in another dtype.
Dims sizes_as(const Call& call, const TensorView& from, DType dtype) {
  if (is_quantized(from.dtype) == is_quantized(dtype)) return from.sizes;
  if (from.rank() == 0 || row_length(from) % kBlockValues != 0) {
    call.fail<ValueError>("x must have rows of a multiple of 32 values, got ", from.sizes);
  }
  return append(drop_last(from.sizes, 1),
                {row_length(from) / (is_quantized(dtype) ? kBlockValues : 1)});
}

nb::object call_copy(nb::handle source, std::optional<int> code, nb::handle out) {
  Call call(code ? "cast" : "copy");
  const TensorView from = call.input(code ? "x" : "src", source);
  const DType dtype = code ? static_cast<DType>(*code) : from.dtype;
  const Dims sizes = sizes_as(call, from, dtype);
  const Result result = code && sizes == from.sizes ? call.output_like(out, from, dtype)
                                                    : call.output(out, sizes, dtype);
  if (code) Arguments("cast", Quantized::allowed).output("out", result.view, dtype, sizes);
  call.run([&](Context& on) { copy(from, result.view, on); });
  return call.finish(result);
}

nb::object call_scale(nb::handle x, nb::handle factor, nb::handle bias, nb::handle out) {
  Call call("scale");
  const TensorView from = call.input("x", x);
  const Scalar times = call.scalar("factor", factor);
  const Scalar plus = call.scalar("bias", bias);
  const Result result = call.output_like(out, from, scale_dtype(from.dtype, times, plus));
  call.run([&](Context& on) { scale(from, times, plus, result.view, on); });
  return call.finish(result);
}

}  // namespace

void bind_elementwise(nb::module_& module) {
  nb::class_<Expr>(module, "Expr")
      .def_static("input", &Expr::input)
      .def_static("constant", to_expression)
      .def("cast", [](const Expr& self, int dtype) { return self.to(static_cast<DType>(dtype)); });
  nb::class_<Fused>(module, "Fused")
      .def("__init__",
           [](Fused* self, const nb::tuple& outputs) {
             new (self) Fused(to_expressions(outputs, nb::none()));
           })
      .def("result_dtypes", result_dtypes)
      .def("describe", describe)
      .def("run", call_fused);
  module.def("op_codes", [] {
    nb::dict codes;
    for (int code = 0; code <= static_cast<int>(Op::where); ++code) {
      codes[nb::cast(name_of(static_cast<Op>(code)))] = code;
    }
    return codes;
  });
  define(module, "apply", call_op);
  define(module, "clamp", call_clamp);
  define(module, "copy", call_copy);
  define(module, "scale", call_scale);
}

}  // namespace tilewright::python
