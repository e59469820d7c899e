#include "tilewright/attention.hpp"

#include "call.hpp"
#include "core/view.hpp"
#include "ops/attention/problem.hpp"

namespace tilewright::python {
namespace {

// In the order of Options in _attention_options.py.
AttentionOptions read_options(Call& call, const nb::tuple& given) {
  std::size_t next = 0;
  const auto tensor = [&](std::string_view name) {
    return call.optional_input(name, given[next++]);
  };
  const auto real = [&] { return nb::cast<std::optional<double>>(given[next++]); };
  const auto whole = [&] { return nb::cast<std::optional<int64_t>>(given[next++]); };
  return {.scale = real(),
          .biases = {tensor("bias"), tensor("bias")},
          .mask = tensor("mask"),
          .causal = static_cast<Causal>(whole().value_or(0)),
          .window = {whole(), whole()},
          .softcap = real(),
          .alibi_slopes = tensor("alibi_slopes"),
          .sinks = tensor("sinks"),
          .kv_lengths = tensor("kv_lengths"),
          .first_position = whole(),
          .q_offsets = tensor("q_offsets"),
          .kv_offsets = tensor("kv_offsets"),
          .page_table = tensor("page_table")};
}

// `lse` is a tensor to write to, or whether one is wanted.
nb::object call_attention(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& given,
                          nb::handle lse, nb::handle out) {
  Call call("attention");
  const TensorView queries = call.input("q", q);
  const TensorView keys = call.input("k", k);
  const TensorView values = call.input("v", v);
  AttentionOptions options = read_options(call, given);
  const Dims shape = attention_shape(queries, keys, values, options);
  const Result result = call.output(out, shape, queries.dtype);
  std::optional<Result> sums;
  if (!lse.is(Py_False)) {
    sums = call.output(lse.is(Py_True) ? nb::none() : lse, drop_last(shape, 1), DType::f32);
    options.lse = sums->view;
  }
  call.run([&](Context& on) { attention(queries, keys, values, result.view, options, on); });
  if (!sums) return call.finish(result);
  return nb::make_tuple(call.finish(result), call.finish(*sums));
}

// `wanted` has an entry like attention's `lse` for each of q, k, v, the two biases and the sinks.
nb::object call_backward(nb::handle grad_out, nb::handle q, nb::handle k, nb::handle v,
                         nb::handle out, nb::handle lse, nb::handle grad_lse,
                         const nb::tuple& given, const nb::tuple& wanted) {
  Call call("attention_backward");
  const TensorView gradient = call.input("grad_out", grad_out);
  const TensorView queries = call.input("q", q);
  const TensorView keys = call.input("k", k);
  const TensorView values = call.input("v", v);
  const TensorView forward = call.input("out", out);
  const auto lse_gradient = call.optional_input("grad_lse", grad_lse);
  AttentionOptions options = read_options(call, given);
  options.lse = call.input("lse", lse);

  const AttentionGradients arguments{queries, keys, values, options.biases, options.sinks};
  AttentionGradients gradients;
  std::array<std::optional<Result>, 6> results;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const nb::handle target = wanted[i];
    const auto& argument = *all_of(arguments)[i];
    if (target.is(Py_False) || !argument || !is_floating(argument->dtype)) continue;
    results[i] =
        call.output_like(target.is(Py_True) ? nb::none() : target, *argument, argument->dtype);
    *all_of(gradients)[i] = results[i]->view;
  }
  call.run([&](Context& on) {
    attention_backward(gradient, queries, keys, values, forward, gradients, options, lse_gradient,
                       on);
  });
  nb::list objects;
  for (const auto& result : results) objects.append(result ? call.finish(*result) : nb::none());
  return nb::tuple(objects);
}

nb::object call_append(nb::handle k, nb::handle v, nb::handle k_pages, nb::handle v_pages,
                       nb::handle page_table, nb::handle kv_lengths, nb::handle q_offsets) {
  Call call("append_kv");
  const TensorView keys = call.input("k", k);
  const TensorView values = call.input("v", v);
  const Result key_pages = call.target("k_pages", k_pages);
  const Result value_pages = call.target("v_pages", v_pages);
  const TensorView table = call.input("page_table", page_table);
  const TensorView lengths = call.input("kv_lengths", kv_lengths);
  const auto offsets = call.optional_input("q_offsets", q_offsets);
  call.run([&](Context& on) {
    append_kv(keys, values, key_pages.view, value_pages.view, table, lengths, offsets, on);
  });
  return nb::make_tuple(call.finish(key_pages), call.finish(value_pages));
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
  define(module, "attention_backward", call_backward);
  define(module, "append_kv", call_append);
  define(module, "merge_attention", call_merge);
}

}  // namespace tilewright::python
