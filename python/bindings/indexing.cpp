#include "call.hpp"
#include "ops/arguments.hpp"
#include "ops/indexing/problem.hpp"

namespace tilewright::python {
namespace {

// Runs op(out, context), where out is like x.
template <class Op>
nb::object update(Call& call, const TensorView& x, nb::handle out, const Op& op) {
  const Result result = call.output_like(out, x, x.dtype);
  call.run([&](Context& on) { op(result.view, on); });
  return call.finish(result);
}

nb::object call_gather(nb::handle x, int64_t dim, nb::handle index, nb::handle out) {
  Call call("gather");
  const TensorView table = call.input("x", x);
  const TensorView indices = call.input("index", index);
  const Result result = call.output(out, indices.sizes, table.dtype);
  call.run([&](Context& on) {
    (result.is_fresh ? gather_fresh : gather)(table, dim, indices, result.view, on);
  });
  return call.finish(result);
}

nb::object call_index_select(nb::handle x, int64_t dim, nb::handle index, nb::handle out) {
  Call call("index_select");
  const TensorView table = call.input("x", x);
  const TensorView indices = call.input("index", index);
  const Result result = call.output(out, index_select_shape(table, dim, indices), table.dtype);
  call.run([&](Context& on) { index_select(table, dim, indices, result.view, on); });
  return call.finish(result);
}

nb::object call_scatter(nb::handle x, int64_t dim, nb::handle index, nb::handle src, int reduce,
                        nb::handle out) {
  Call call("scatter");
  const TensorView table = call.input("x", x);
  const TensorView indices = call.input("index", index);
  const Operand values = call.operand("src", src);
  return update(call, table, out, [&](const TensorView& to, Context& on) {
    scatter(table, dim, indices, values, to, static_cast<Reduce>(reduce), on);
  });
}

nb::object call_index_update(bool adds, nb::handle x, int64_t dim, nb::handle index, nb::handle src,
                             nb::handle out) {
  Call call(adds ? "index_add" : "index_copy");
  const TensorView table = call.input("x", x);
  const TensorView indices = call.input("index", index);
  const TensorView values = call.input("src", src);
  return update(call, table, out, [&](const TensorView& to, Context& on) {
    (adds ? index_add : index_copy)(table, dim, indices, values, to, on);
  });
}

nb::object call_select_scatter(nb::handle x, nb::handle src, int64_t dim, int64_t index,
                               nb::handle out) {
  Call call("select_scatter");
  const TensorView whole = call.input("x", x);
  const TensorView part = call.input("src", src);
  return update(call, whole, out, [&](const TensorView& to, Context& on) {
    select_scatter(whole, part, dim, index, to, on);
  });
}

nb::object call_slice_scatter(nb::handle x, nb::handle src, int64_t dim,
                              std::optional<int64_t> start, std::optional<int64_t> end,
                              int64_t step, nb::handle out) {
  Call call("slice_scatter");
  const TensorView whole = call.input("x", x);
  const TensorView part = call.input("src", src);
  return update(call, whole, out, [&](const TensorView& to, Context& on) {
    slice_scatter(whole, part, dim, {start, end, step}, to, on);
  });
}

// The backward pass if there is a gradient.
nb::object call_nll_loss(nb::handle grad_output, nb::handle x, nb::handle target, nb::handle weight,
                         int64_t ignore_index, int reduction, nb::handle out) {
  Call call(grad_output.is_none() ? "nll_loss" : "nll_loss_backward");
  const auto gradient = call.optional_input("grad_output", grad_output);
  const TensorView scores = call.input("x", x);
  const TensorView classes = call.input("target", target);
  const NllLossOptions options{call.optional_input("weight", weight), ignore_index,
                               static_cast<LossReduction>(reduction)};
  if (gradient) {
    return update(call, scores, out, [&](const TensorView& to, Context& on) {
      Arguments("nll_loss_backward").output("out", to, scores.dtype, scores.sizes);
      nll_loss_backward(*gradient, classes, to, options, on);
    });
  }
  const bool is_reduced = options.reduction != LossReduction::none;
  const Result result = call.output(out, is_reduced ? Dims{} : classes.sizes, scores.dtype);
  call.run([&](Context& on) { nll_loss(scores, classes, result.view, options, on); });
  return call.finish(result);
}

}  // namespace

void bind_indexing(nb::module_& module) {
  define(module, "gather", call_gather);
  define(module, "index_select", call_index_select);
  define(module, "scatter", call_scatter);
  define(module, "index_update", call_index_update);
  define(module, "select_scatter", call_select_scatter);
  define(module, "slice_scatter", call_slice_scatter);
  define(module, "nll_loss", call_nll_loss);
}

}  // namespace tilewright::python
