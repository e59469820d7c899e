#include "call.hpp"
#include "ops/matmul/plans.hpp"

namespace tilewright::python {
namespace {

nb::object call_matmul(Call& call, nb::handle a, nb::handle b, nb::handle out) {
  const TensorView left = call.input("a", a);
  return call.run(plan_matmul(left, call.input("b", b), call.out(out), context()));
}

nb::object call_linear(Call& call, nb::handle x, nb::handle weight, nb::handle bias,
                       nb::handle out) {
  const TensorView rows = call.input("x", x);
  return call.run(plan_linear(rows, call.input("weight", weight), call.optional_input("bias", bias),
                              call.out(out), context()));
}

}  // namespace

void bind_matmul(nb::module_& module) {
  define(module, "matmul", call_matmul, "a", "b", "out");
  define(module, "linear", call_linear, "x", "weight", "bias", "out");
}

}  // namespace tilewright::python
