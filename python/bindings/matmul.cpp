#include "tilewright/matmul.hpp"

#include "call.hpp"

namespace tilewright::python {
namespace {

nb::object call_matmul(nb::handle a, nb::handle b, nb::handle out) {
  Call call("matmul");
  const TensorView left = call.input("a", a);
  const TensorView right = call.input("b", b);
  const Result result = call.output(out, matmul_shape(left, right), left.dtype);
  call.run([&](Context& on) { matmul(left, right, result.view, on); });
  return call.finish(result);
}

nb::object call_linear(nb::handle x, nb::handle weight, nb::handle bias, nb::handle out) {
  Call call("linear");
  const TensorView rows = call.input("x", x);
  const TensorView weights = call.input("weight", weight);
  const auto added = call.optional_input("bias", bias);
  const Result result = call.output(out, linear_shape(rows, weights), rows.dtype);
  call.run([&](Context& on) { linear(rows, weights, added, result.view, on); });
  return call.finish(result);
}

}  // namespace

void bind_matmul(nb::module_& module) {
  define(module, "matmul", call_matmul);
  define(module, "linear", call_linear);
}

}  // namespace tilewright::python
