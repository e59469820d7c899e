#include "tilewright/elementwise.hpp"
#include "call.hpp"
#include "ops/elementwise/plans.hpp"
#include "program.hpp"

namespace tilewright::python {
namespace {

Op op_named(nb::handle name) {
  static const auto ops = [] {
    nb::dict by_name;
    for (int code = 0; code <= static_cast<int>(Op::where); ++code) {
      by_name[nb::cast(name_of(static_cast<Op>(code)))] = code;
    }
    return by_name.release();
  }();
  const nb::handle code = PyDict_GetItem(ops.ptr(), name.ptr());
  if (!code.is_valid()) fail<ValueError>("apply", "there is no op named ", nb::repr(name).c_str());
  return static_cast<Op>(PyLong_AsLong(code.ptr()));
}

std::vector<Operand> to_operands(Call& call, const nb::tuple& arguments) {
  std::vector<Operand> operands;
  operands.reserve(arguments.size());
  for (const nb::handle argument : arguments)
    operands.push_back(call.operand("an operand", argument));
  return operands;
}

// `dtype` names that of a fresh result, if it is not the result's own.
Destination to_destination(Call& call, nb::handle out, nb::handle dtype) {
  if (!out.is_none()) return call.target("out", out);
  return dtype.is_none() ? Destination() : dtype_named(call.op(), dtype);
}

nb::object evaluate(Call& call, const Fused& expression, std::span<const Operand> inputs,
                    std::span<const Destination> outputs, bool as_tuple = false) {
  const ElementwiseCall described{call.op(), expression, inputs, outputs};
  const auto run = [&](Plan& plan) { return as_tuple ? call.run_for_tuple(plan) : call.run(plan); };
  if (!call.is_dry() && !is_keeping_plans()) return run(*KeptPlan(described, context()));
  // The shapes in a kept plan follow the arguments of an earlier call.
  Plan plan = plan_elementwise(described, context());
  return run(plan);
}

nb::object evaluate_one(Call& call, const Fused& expression, const nb::tuple& arguments,
                        nb::handle out) {
  const std::vector<Operand> inputs = to_operands(call, arguments);
  const Destination destination = to_destination(call, out, nb::none());
  return evaluate(call, expression, inputs, {&destination, 1});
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
  const DefaultFloatMode mode;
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

nb::object call_op(Call& call, nb::handle name, nb::handle operands, nb::handle out) {
  const Op op = op_named(name);
  const nb::tuple arguments(operands);
  if (is_tracing(arguments)) return nb::cast(fold(op, to_expressions(arguments, out)));
  call.rename(name_of(op));
  return evaluate_one(call, expression_of(op, arguments.size()), arguments, out);
}

nb::object call_clamp(Call& call, nb::handle x, nb::handle low, nb::handle high, nb::handle out) {
  const nb::tuple arguments = nb::make_tuple(x, low, high);
  if (!is_tracing(arguments)) return evaluate_one(call, clamp_expression(), arguments, out);
  const std::vector<Expr> operands = to_expressions(arguments, out);
  return nb::cast(clamp(operands[0], operands[1], operands[2]));
}

nb::object call_scale(Call& call, nb::handle x, nb::handle factor, nb::handle bias, nb::handle out,
                      nb::handle dtype) {
  if (nb::isinstance<Expr>(x)) {
    const std::vector<Expr> operands = to_expressions(nb::make_tuple(x, factor, bias), out);
    return nb::cast(operands[0].scaled(operands[1], operands[2]));
  }
  const std::array<Operand, 3> inputs{call.input("x", x), call.scalar("factor", factor),
                                      call.scalar("bias", bias)};
  const Destination destination = to_destination(call, out, dtype);
  return evaluate(call, scale_expression(), inputs, {&destination, 1});
}

// `outs` and `dtypes` are None, or have an entry for each output.
nb::object call_fused(Call& call, nb::handle expression, nb::handle inputs, nb::handle outs,
                      nb::handle dtypes) {
  const auto& fused = nb::cast<const Fused&>(expression);
  const std::size_t count = fused.graph().outputs.size();
  if (!outs.is_none() && nb::len(outs) != count) {
    call.fail<ValueError>("out must hold ", count, " tensors, got ", nb::len(outs));
  }
  const nb::tuple arguments(inputs);
  const std::vector<Operand> operands = to_operands(call, arguments);
  std::vector<Destination> destinations(count);
  for (std::size_t i = 0; i < count; ++i) {
    const auto entry = [i](nb::handle all) {
      return all.is_none() ? nb::none() : nb::object(all[i]);
    };
    destinations[i] = to_destination(call, entry(outs), entry(dtypes));
  }
  return evaluate(call, fused, operands, destinations, true);
}

nb::object describe_node(const GraphNode& node) {
  using Kind = GraphNode::Kind;
  const int first = node.arguments[0];
  const Scalar& number = node.constant;
  if (node.kind == Kind::input) return nb::make_tuple("input", first);
  if (node.kind == Kind::cast) return nb::make_tuple("cast", first, name_of(node.dtype));
  if (node.kind == Kind::constant) {
    if (is_floating(number.dtype())) return nb::make_tuple("constant", number.real());
    if (number.dtype() == DType::boolean) return nb::make_tuple("constant", number.integer() != 0);
    return nb::make_tuple("constant", number.integer());
  }
  nb::list call;
  call.append(node.kind == Kind::scale ? "scale" : name_of(node.op));
  for (int i = 0; i < arity_of(node); ++i) call.append(node.arguments[i]);
  return call;
}

// The nodes as [kind or op, arguments...], and the numbers of the outputs.
nb::tuple describe(const Fused& fused) {
  nb::list nodes;
  for (const GraphNode& node : fused.graph().nodes) nodes.append(describe_node(node));
  return nb::make_tuple(nodes, fused.graph().outputs);
}

nb::object call_copy(Call& call, nb::handle src, nb::handle out) {
  const TensorView source = call.input("src", src);
  return call.run(plan_copy(source, call.out(out), context()));
}

nb::object call_cast(Call& call, nb::handle x, nb::handle dtype, nb::handle out) {
  const DType wanted = dtype_named("cast", dtype);
  if (nb::isinstance<Expr>(x))
    return nb::cast(to_expressions(nb::make_tuple(x), out)[0].to(wanted));
  const TensorView source = call.input("x", x);
  return call.run(plan_cast(source, wanted, call.out(out), context()));
}

}  // namespace

void bind_elementwise(nb::module_& module) {
  nb::class_<Expr>(module, "Expr")
      .def_static("input", &Expr::input)
      .def_static("constant", to_expression);
  nb::class_<Fused>(module, "Fused")
      .def("__init__",
           [](Fused* self, const nb::tuple& outputs) {
             new (self) Fused(to_expressions(outputs, nb::none()));
           })
      .def("describe", describe);
  define(module, "apply", call_op, "op", "operands", "out");
  define(module, "clamp", call_clamp, "x", "low", "high", "out");
  define(module, "scale", call_scale, "x", "factor", "bias", "out", "dtype");
  define(module, "fuse", call_fused, "expression", "inputs", "outs", "dtypes");
  define(module, "copy", call_copy, "src", "out");
  define(module, "cast", call_cast, "x", "dtype", "out");
}

}  // namespace tilewright::python
