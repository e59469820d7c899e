#include "call.hpp"
#include "ops/attention/plans.hpp"

namespace tilewright::python {
namespace {

// Null if no option of that name may be a list.
std::optional<TensorView>* listed_option(AttentionOptions& options, std::string_view name) {
  if (name == "alibi_slopes") return &options.alibi_slopes;
  if (name == "sinks") return &options.sinks;
  if (name == "kv_lengths") return &options.kv_lengths;
  if (name == "q_offsets") return &options.q_offsets;
  if (name == "kv_offsets") return &options.kv_offsets;
  return name == "page_table" ? &options.page_table : nullptr;
}

AttentionOptions read_options(Call& call, nb::handle given) {
  AttentionOptions options;
  for (const auto [key, value] : nb::cast<nb::dict>(given)) {
    if (value.is_none()) continue;
    const auto name = nb::cast<std::string_view>(key);
    if (auto* tensor = listed_option(options, name)) {
      *tensor = call.listed(name, value, name == "alibi_slopes" || name == "sinks");
    } else if (name == "bias" || name == "second_bias") {
      options.biases[name == "bias" ? 0 : 1] = call.input("bias", value);
    } else if (name == "mask") {
      options.mask = call.input(name, value);
    } else if (name == "scale" || name == "softcap") {
      (name == "scale" ? options.scale : options.softcap) = call.real(name, value);
    } else if (name == "left" || name == "right") {
      (name == "left" ? options.window.left : options.window.right) = call.integer("window", value);
    } else if (name == "first_position") {
      options.first_position = call.integer(name, value);
    } else if (name == "causal") {
      options.causal = call.choice<Causal>(name, value, {"", "bottom_right", "top_left"});
    } else if (name == "precision") {
      options.precision = call.choice<Precision>(name, value, {"exact", "fast"});
    } else {
      call.fail<TypeError>("there is no option named ", name);
    }
  }
  return options;
}

// `lse` is a tensor to write to, or whether one is wanted.
nb::object call_attention(Call& call, nb::handle q, nb::handle k, nb::handle v, nb::handle options,
                          nb::handle lse, nb::handle out) {
  if (torch::is_tensor(q)) call.allow_gradients();
  const TensorView queries = call.input("q", q);
  const TensorView keys = call.input("k", k);
  const TensorView values = call.input("v", v);
  AttentionOptions read = read_options(call, options);
  const Out result = call.out(out);
  if (call.needs_gradient()) {
    nb::dict named;
    named["q"] = q, named["k"] = k, named["v"] = v;
    named["options"] = options, named["lse"] = lse, named["out"] = out;
    return record("attention_with_gradient", named);
  }
  if (!lse.is_none() && !PyBool_Check(lse.ptr())) read.lse = call.target("lse", lse);
  return call.run(plan_attention(queries, keys, values, read, result, lse.is(Py_True), context()));
}

// `wanted` maps names to a tensor to write to, or None. The result maps them to the gradients,
// leaving out those of absent and quantised arguments.
nb::object call_backward(Call& call, nb::handle grad_out, nb::handle q, nb::handle k, nb::handle v,
                         nb::handle out, nb::handle lse, nb::handle grad_lse, nb::handle options,
                         nb::handle wanted) {
  const TensorView gradient = call.input("grad_out", grad_out);
  const TensorView queries = call.input("q", q);
  const TensorView keys = call.input("k", k);
  const TensorView values = call.input("v", v);
  const TensorView forward = call.input("out", out);
  const auto lse_gradient = call.optional_input("grad_lse", grad_lse);
  AttentionOptions read = read_options(call, options);
  read.lse = call.input("lse", lse);

  static constexpr std::array kNames{"q", "k", "v", "bias", "second_bias", "sinks"};
  const std::array<std::optional<TensorView>, kNames.size()> arguments{
      queries, keys, values, read.biases[0], read.biases[1], read.sinks};
  const auto targets = nb::cast<nb::dict>(wanted);
  WantedGradients outs;
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    if (!arguments[i] || !is_floating(arguments[i]->dtype) || !targets.contains(kNames[i]))
      continue;
    outs[i].emplace(call.out(targets[kNames[i]]));
  }
  Plan plan = plan_attention_backward(gradient, queries, keys, values, forward, read, lse_gradient,
                                      outs, context());
  nb::object results = call.run_for_tuple(plan);
  if (nb::isinstance<Refusal>(results)) return results;
  nb::dict named;
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    if (outs[i]) named[kNames[i]] = results[named.size()];
  }
  return named;
}

nb::object call_append(Call& call, nb::handle k, nb::handle v, nb::handle k_pages,
                       nb::handle v_pages, nb::handle page_table, nb::handle kv_lengths,
                       nb::handle q_offsets) {
  const TensorView keys = call.input("k", k);
  const TensorView values = call.input("v", v);
  const TensorView key_pages = call.target("k_pages", k_pages);
  const TensorView value_pages = call.target("v_pages", v_pages);
  const TensorView table = call.listed("page_table", page_table);
  const TensorView lengths = call.listed("kv_lengths", kv_lengths);
  std::optional<TensorView> offsets;
  if (!q_offsets.is_none()) offsets = call.listed("q_offsets", q_offsets);
  return call.run(
      plan_append_kv(keys, values, key_pages, value_pages, table, lengths, offsets, context()));
}

nb::object call_merge(Call& call, nb::handle outs, nb::handle lses) {
  std::vector<TensorView> out_views;
  std::vector<TensorView> lse_views;
  const nb::tuple held_outs(outs);
  const nb::tuple held_lses(lses);
  for (const nb::handle part : held_outs) out_views.push_back(call.input("outs", part));
  for (const nb::handle part : held_lses) lse_views.push_back(call.input("lses", part));
  if (out_views.empty()) call.fail<ValueError>("outs must not be empty");
  return call.run(plan_merge_attention(out_views, lse_views, {}, {}, context()));
}

}  // namespace

void bind_attention(nb::module_& module) {
  define(module, "attention", call_attention, "q", "k", "v", "options", "lse", "out");
  define(module, "attention_backward", call_backward, "grad_out", "q", "k", "v", "out", "lse",
         "grad_lse", "options", "wanted");
  define(module, "append_kv", call_append, "k", "v", "k_pages", "v_pages", "page_table",
         "kv_lengths", "q_offsets");
  define(module, "merge_attention", call_merge, "outs", "lses");
}

}  // namespace tilewright::python
