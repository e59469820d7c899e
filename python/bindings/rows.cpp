#include "call.hpp"
#include "ops/rows/plans.hpp"

namespace tilewright::python {
namespace {

nb::object call_rms_norm(Call& call, nb::handle x, nb::handle weight, nb::handle eps,
                         nb::handle out) {
  const TensorView rows = call.input("x", x);
  return call.run(plan_rms_norm(rows, call.optional_input("weight", weight), call.real("eps", eps),
                                call.out(out), context()));
}

nb::object call_layer_norm(Call& call, nb::handle x, nb::handle weight, nb::handle bias,
                           nb::handle eps, nb::handle out) {
  const TensorView rows = call.input("x", x);
  return call.run(plan_layer_norm(rows, call.optional_input("weight", weight),
                                  call.optional_input("bias", bias), call.real("eps", eps),
                                  call.out(out), context()));
}

template <auto PlanOf>
nb::object call_softmax(Call& call, nb::handle x, nb::handle dim, nb::handle out) {
  const TensorView rows = call.input("x", x);
  return call.run(PlanOf(rows, call.integer("dim", dim), call.out(out), context()));
}

nb::object call_rope(Call& call, nb::handle x, nb::handle cos, nb::handle sin,
                     nb::handle interleaved, nb::handle out) {
  const TensorView rows = call.input("x", x);
  return call.run(plan_rope(rows, call.input("cos", cos), call.input("sin", sin),
                            nb::cast<bool>(interleaved), call.out(out), context()));
}

}  // namespace

void bind_rows(nb::module_& module) {
  define(module, "rms_norm", call_rms_norm, "x", "weight", "eps", "out");
  define(module, "layer_norm", call_layer_norm, "x", "weight", "bias", "eps", "out");
  define(module, "softmax", call_softmax<plan_softmax>, "x", "dim", "out");
  define(module, "log_softmax", call_softmax<plan_log_softmax>, "x", "dim", "out");
  define(module, "rope", call_rope, "x", "cos", "sin", "interleaved", "out");
}

}  // namespace tilewright::python
