#include "call.hpp"
#include "ops/elementwise_call.hpp"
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

nb::object call_copy(nb::handle source, std::optional<int> dtype, nb::handle out) {
  Call call(dtype ? "cast" : "copy");
  const TensorView from = call.input(dtype ? "x" : "src", source);
  const Result result = dtype ? call.output_like(out, from, static_cast<DType>(*dtype))
                              : call.output(out, from.sizes, from.dtype);
  if (dtype) Arguments("cast").output("out", result.view, static_cast<DType>(*dtype), from.sizes);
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
      .def("cast", [](const Expr& self, int dtype) { return self.to(static_cast<DType>(dtype)); });
  nb::class_<Fused>(module, "Fused")
      .def("__init__",
           [](Fused* self, const nb::tuple& outputs) {
             new (self) Fused(to_expressions(outputs, nb::none()));
           })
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
