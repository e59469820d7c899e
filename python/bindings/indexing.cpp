#include "call.hpp"
#include "ops/indexing/plans.hpp"

namespace tilewright::python {
namespace {

template <auto PlanSelection>
nb::object call_selection(Call& call, nb::handle x, nb::handle dim, nb::handle index,
                          nb::handle out) {
  const TensorView table = call.input("x", x);
  const TensorView indices = call.input("index", index);
  return call.run(
      PlanSelection(table, call.integer("dim", dim), indices, call.out(out), context()));
}

Order read_order(const Call& call, nb::handle ordered) {
  if (!ordered.is_none() && !PyBool_Check(ordered.ptr()))
    call.fail<TypeError>("ordered must be True or False, got ", nb::repr(ordered).c_str());
  return ordered.is(Py_False) ? Order::any : Order::by_index;
}

nb::object call_scatter(Call& call, nb::handle x, nb::handle dim, nb::handle index, nb::handle src,
                        nb::handle reduce, nb::handle out, nb::handle ordered) {
  const TensorView table = call.input("x", x);
  const TensorView indices = call.input("index", index);
  const Operand values = call.operand("src", src);
  const auto how =
      call.choice<Reduce>("reduce", reduce, {"", "sum", "prod", "mean", "amin", "amax"});
  return call.run(plan_scatter(table, call.integer("dim", dim), indices, values, how,
                               read_order(call, ordered), call.out(out), context()));
}

nb::object call_index_copy(Call& call, nb::handle x, nb::handle dim, nb::handle index,
                           nb::handle src, nb::handle out) {
  const TensorView table = call.input("x", x);
  const TensorView indices = call.input("index", index);
  const TensorView values = call.input("src", src);
  return call.run(
      plan_index_copy(table, call.integer("dim", dim), indices, values, call.out(out), context()));
}

nb::object call_index_add(Call& call, nb::handle x, nb::handle dim, nb::handle index,
                          nb::handle src, nb::handle out, nb::handle ordered) {
  const TensorView table = call.input("x", x);
  const TensorView indices = call.input("index", index);
  const TensorView values = call.input("src", src);
  return call.run(plan_index_add(table, call.integer("dim", dim), indices, values,
                                 read_order(call, ordered), call.out(out), context()));
}

nb::object call_select_scatter(Call& call, nb::handle x, nb::handle src, nb::handle dim,
                               nb::handle index, nb::handle out) {
  const TensorView whole = call.input("x", x);
  const TensorView part = call.input("src", src);
  return call.run(plan_select_scatter(whole, part, call.integer("dim", dim),
                                      call.integer("index", index), call.out(out), context()));
}

nb::object call_slice_scatter(Call& call, nb::handle x, nb::handle src, nb::handle dim,
                              nb::handle start, nb::handle end, nb::handle step, nb::handle out) {
  const TensorView whole = call.input("x", x);
  const TensorView part = call.input("src", src);
  const Slice slice{call.optional_integer("start", start), call.optional_integer("end", end),
                    call.integer("step", step)};
  return call.run(
      plan_slice_scatter(whole, part, call.integer("dim", dim), slice, call.out(out), context()));
}

NllLossOptions read_loss_options(Call& call, nb::handle weight, nb::handle ignore_index,
                                 nb::handle reduction) {
  return {call.optional_input("weight", weight), call.integer("ignore_index", ignore_index),
          call.choice<LossReduction>("reduction", reduction, {"none", "mean", "sum"})};
}

nb::object call_nll_loss(Call& call, nb::handle x, nb::handle target, nb::handle weight,
                         nb::handle ignore_index, nb::handle reduction, nb::handle out) {
  const TensorView scores = call.input("x", x);
  const TensorView classes = call.input("target", target);
  const NllLossOptions options = read_loss_options(call, weight, ignore_index, reduction);
  return call.run(plan_nll_loss(scores, classes, options, call.out(out), context()));
}

nb::object call_nll_loss_backward(Call& call, nb::handle grad_output, nb::handle x,
                                  nb::handle target, nb::handle weight, nb::handle ignore_index,
                                  nb::handle reduction, nb::handle out) {
  const TensorView gradient = call.input("grad_output", grad_output);
  const TensorView scores = call.input("x", x);
  const TensorView classes = call.input("target", target);
  const NllLossOptions options = read_loss_options(call, weight, ignore_index, reduction);
  return call.run(
      plan_nll_loss_backward(gradient, scores, classes, options, call.out(out), context()));
}

}  // namespace

void bind_indexing(nb::module_& module) {
  define(module, "gather", call_selection<plan_gather>, "x", "dim", "index", "out");
  define(module, "index_select", call_selection<plan_index_select>, "x", "dim", "index", "out");
  define(module, "scatter", call_scatter, "x", "dim", "index", "src", "reduce", "out", "ordered");
  define(module, "index_copy", call_index_copy, "x", "dim", "index", "src", "out");
  define(module, "index_add", call_index_add, "x", "dim", "index", "src", "out", "ordered");
  define(module, "select_scatter", call_select_scatter, "x", "src", "dim", "index", "out");
  define(module, "slice_scatter", call_slice_scatter, "x", "src", "dim", "start", "end", "step",
         "out");
  define(module, "nll_loss", call_nll_loss, "x", "target", "weight", "ignore_index", "reduction",
         "out");
  define(module, "nll_loss_backward", call_nll_loss_backward, "grad_output", "x", "target",
         "weight", "ignore_index", "reduction", "out");
}

}  // namespace tilewright::python
