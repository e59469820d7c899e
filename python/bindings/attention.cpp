#include "tilewright/attention.hpp"

#include "call.hpp"
#include "core/view.hpp"

namespace tilewright::python {
namespace {

nb::object call_attention(nb::handle q, nb::handle k, nb::handle v, nb::handle out,
                          std::optional<double> scale, nb::handle bias, nb::handle second_bias,
                          nb::handle mask, int causal, std::optional<int64_t> left,
                          std::optional<int64_t> right, std::optional<double> softcap,
                          nb::handle alibi_slopes, nb::handle sinks, nb::handle kv_lengths,
                          bool return_lse) {
  Call call("attention");
  const TensorView queries = call.input("q", q);
  const TensorView keys = call.input("k", k);
  const TensorView values = call.input("v", v);
  AttentionOptions options{
      .scale = scale,
      .biases = {call.optional_input("bias", bias), call.optional_input("bias", second_bias)},
      .mask = call.optional_input("mask", mask),
      .causal = static_cast<Causal>(causal),
      .window = {left, right},
      .softcap = softcap,
      .alibi_slopes = call.optional_input("alibi_slopes", alibi_slopes),
      .sinks = call.optional_input("sinks", sinks),
      .kv_lengths = call.optional_input("kv_lengths", kv_lengths)};
  const Dims shape = attention_shape(queries, keys, values);
  const Result result = call.output(out, shape, queries.dtype);
  std::optional<Result> lse;
  if (return_lse) {
    lse = call.output(nb::none(), drop_last(shape, 1), DType::f32);
    options.lse = lse->view;
  }
  call.run([&](Context& on) { attention(queries, keys, values, result.view, options, on); });
  if (!lse) return call.finish(result);
  return nb::make_tuple(call.finish(result), call.finish(*lse));
}

nb::object call_merge(const nb::tuple& outs, const nb::tuple& lses) {
  Call call("merge_attention");
  std::vector<TensorView> out_views;
  std::vector<TensorView> lse_views;
  for (const nb::handle part : outs) out_views.push_back(call.input("outs", part));
  for (const nb::handle part : lses) lse_views.push_back(call.input("lses", part));
  if (out_views.empty()) call.fail<ValueError>("outs must not be empty");
  const Result out = call.output(nb::none(), out_views[0].sizes, out_views[0].dtype);
  const Result lse = call.output(nb::none(), drop_last(out_views[0].sizes, 1), DType::f32);
  call.run([&](Context& on) { merge_attention(out_views, lse_views, out.view, lse.view, on); });
  return nb::make_tuple(call.finish(out), call.finish(lse));
}

}  // namespace

void bind_attention(nb::module_& module) {
  define(module, "attention", call_attention);
  define(module, "merge_attention", call_merge);
}

}  // namespace tilewright::python
