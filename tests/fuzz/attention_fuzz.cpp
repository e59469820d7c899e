#include "trial.hpp"

namespace tilewright::fuzz {
namespace {

using reference::get;
using Views = Trial::Views;

constexpr double kTolerance = 0.03;

struct Heads {
  explicit Heads(Trial& trial)
      : kv(trial.number(1 + trial.below(2))),
        all(trial.number(std::clamp<int64_t>(kv, 0, 1 << 30) * (1 + trial.below(3)))),
        d(trial.size()),
        dv(trial.size()),
        dtype(trial.narrow_float()) {}

  int64_t kv, all, d, dv;
  DType dtype;
};

AttentionOptions scalar_options(Trial& trial) {
  AttentionOptions options{.causal = static_cast<Causal>(trial.below(4))};
  if (trial.flip()) options.scale = std::array{0.25, 0.0, -0.5, 1e300, double{NAN}}[trial.below(5)];
  if (trial.flip()) options.softcap = std::array{2.0, 50.0, 0.0, -1.0, 1e-300}[trial.below(5)];
  if (trial.flip()) options.window.left = trial.number(trial.below(9));
  if (trial.flip()) options.window.right = trial.number(trial.below(9));
  if (trial.flip()) options.first_position = trial.number(trial.below(9) - 3);
  return options;
}

TensorView with_heads(const TensorView& view) {
  return view.rank() == 2 ? unsqueeze(view, 0) : view;
}

// The part of a packed tensor that belongs to a sequence, as [heads, rows, d].
TensorView unpack(const TensorView& packed, const TensorView& offsets, int64_t sequence) {
  const auto first = get<int64_t>(offsets, {sequence});
  return transpose(slice(packed, 0, first, get<int64_t>(offsets, {sequence + 1}) - first), 0, 1);
}

// Where a cache has the element [head, key, column] of a sequence.
Dims slot_of(const TensorView& pages, const TensorView& table, int64_t sequence, const Dims& at) {
  const int64_t page_size = pages.sizes[1];
  return {get<int64_t>(table, {sequence, at[1] / page_size}), at[1] % page_size, at[0], at[2]};
}

void try_backward(Trial& trial, const Views& inputs, const TensorView& out,
                  const AttentionOptions& options) {
  const TensorView grad_out = trial.tensor(out.dtype, out.sizes, 1);
  Views gradients;
  for (const TensorView& input : inputs)
    gradients.push_back(trial.tensor(input.dtype, input.sizes));
  const AttentionGradients wanted{gradients[0], gradients[1], gradients[2]};
  trial.verify(
      gradients, kTolerance,
      [&] { attention_backward(grad_out, inputs[0], inputs[1], inputs[2], out, wanted, options); },
      [&](const Views& to) {
        Views sums;
        for (const TensorView& gradient : to) sums.push_back(trial.scratch(gradient.sizes));
        if (element_count(out.sizes) > 0) {
          reference::attention_backward(grad_out, with_heads(inputs[0]), with_heads(inputs[1]),
                                        with_heads(inputs[2]), with_heads(out),
                                        {sums[0], sums[1], sums[2]}, options, {});
        }
        for (int i = 0; i < 3; ++i)
          reference::map([](auto x) { return x[0]; }, {&sums[i], 1}, to[i]);
      });
}

}  // namespace

void try_attention(Trial& trial) {
  const Dims batch = trial.shape(0, 3);
  const Heads heads(trial);
  const int64_t rows = trial.size(), keys = trial.size();
  const auto operand = [&](int64_t count, int64_t length, int64_t d) {
    return trial.tensor(
        heads.dtype, append(trial.flip() ? trial.broadcastable(batch) : batch, {count, length, d}),
        1);
  };
  const TensorView q = operand(heads.all, rows, heads.d);
  const TensorView k = operand(heads.kv, keys, heads.d);
  const TensorView v = operand(heads.kv, keys, heads.dv);
  const TensorView out = trial.tensor(heads.dtype, append(batch, {heads.all, rows, heads.dv}));
  AttentionOptions options = scalar_options(trial);
  const Dims scores = append(batch, {heads.all, rows, keys});
  for (auto& bias : options.biases) {
    if (trial.flip()) bias = trial.tensor(trial.narrow_float(), trial.broadcastable(scores));
  }
  if (trial.flip()) options.mask = trial.tensor(DType::boolean, trial.broadcastable(scores));
  // Far positions would leave float32 no digits for the scores.
  if (trial.flip() && !options.first_position)
    options.alibi_slopes = trial.tensor(DType::f32, {heads.all}, 1);
  if (trial.flip()) options.sinks = trial.tensor(DType::f32, {heads.all});
  if (trial.flip()) options.kv_lengths = trial.indices(trial.broadcastable(batch), keys);
  Views outputs{out};
  if (trial.flip())
    outputs.push_back(*(options.lse = trial.tensor(DType::f32, drop_last(scores, 1))));

  bool has_run = false;
  trial.verify(
      outputs, kTolerance,
      [&] {
        attention(q, k, v, out, options);
        has_run = true;
      },
      [&](const Views& to) {
        AttentionOptions own = options;
        if (own.lse) own.lse = to[1];
        reference::attention(with_heads(q), with_heads(k), with_heads(v), with_heads(to[0]), own);
      });
  // With shared memory, the forward call may have overwritten its inputs.
  if (has_run && !trial.has_shared_memory() && trial.flip())
    try_backward(trial, {q, k, v}, out, options);
}

void try_batched_attention(Trial& trial) {
  const Heads heads(trial);
  const int64_t sequences = trial.size(), rows = trial.size(), keys = trial.size(),
                pages = trial.size();
  const bool is_packed = trial.flip(), is_paged = trial.flip();
  const auto like_q = [&](int64_t d) {
    return trial.tensor(
        heads.dtype, is_packed ? Dims{rows, heads.all, d} : Dims{sequences, heads.all, rows, d}, 1);
  };
  const auto like_k = [&](int64_t d) {
    return trial.tensor(heads.dtype,
                        is_paged ? Dims{pages, keys, heads.kv, d} : Dims{keys, heads.kv, d}, 1);
  };
  const TensorView q = like_q(heads.d), k = like_k(heads.d), v = like_k(heads.dv),
                   out = like_q(heads.dv);
  const AttentionOptions plain = scalar_options(trial);
  AttentionOptions options = plain;
  if (is_packed) options.q_offsets = trial.offsets(sequences, rows);
  if (is_paged) {
    options.page_table = trial.indices({sequences, trial.size()}, pages);
    options.kv_lengths = trial.indices({sequences}, trial.below(40));
  } else {
    options.kv_offsets = trial.offsets(sequences, keys);
  }
  const auto keys_of = [&](const TensorView& cache, int64_t sequence) {
    if (!is_paged) return unpack(cache, *options.kv_offsets, sequence);
    const TensorView dense = trial.scratch(
        {cache.sizes[2], get<int64_t>(*options.kv_lengths, {sequence}), cache.sizes[3]});
    reference::for_each_element(dense.sizes, [&](const Dims& at) {
      reference::put(dense, at, get(cache, slot_of(cache, *options.page_table, sequence, at)));
    });
    return dense;
  };
  trial.verify(
      {out}, kTolerance, [&] { attention(q, k, v, out, options); },
      [&](const Views& to) {
        const auto rows_of = [&](const TensorView& view, int64_t sequence) {
          if (is_packed) return unpack(view, *options.q_offsets, sequence);
          return select(broadcast_to(view, append(drop_last(out.sizes, 1), {row_length(view)})), 0,
                        sequence);
        };
        for (int64_t i = 0; i < (is_packed ? options.q_offsets->sizes[0] - 1 : out.sizes[0]); ++i) {
          reference::attention(rows_of(q, i), keys_of(k, i), keys_of(v, i), rows_of(to[0], i),
                               plain);
        }
      });
}

void try_append_kv(Trial& trial) {
  const Heads heads(trial);
  const int64_t sequences = trial.size(), rows = trial.size(), page_size = trial.size(),
                pages = trial.size();
  const bool is_packed = trial.flip();
  Views sources, caches;
  for (const int64_t d : {heads.d, heads.dv}) {
    sources.push_back(trial.tensor(
        heads.dtype, is_packed ? Dims{rows, heads.kv, d} : Dims{sequences, heads.kv, rows, d}));
    caches.push_back(trial.tensor(trial.narrow_float(), {pages, page_size, heads.kv, d}));
  }
  const TensorView table = trial.indices({sequences, trial.size()}, pages);
  const TensorView lengths = trial.indices({sequences}, trial.below(40));
  std::optional<TensorView> offsets;
  if (is_packed) offsets = trial.offsets(sequences, rows);
  trial.verify(
      caches, 0,
      [&] { append_kv(sources[0], sources[1], caches[0], caches[1], table, lengths, offsets); },
      [&](const Views& to) {
        for (int which = 0; which < 2; ++which) {
          for (int64_t i = 0; element_count(sources[which].sizes) > 0 && i < table.sizes[0]; ++i) {
            const TensorView fresh =
                is_packed ? unpack(sources[which], *offsets, i) : select(sources[which], 0, i);
            const int64_t first = get<int64_t>(lengths, {i}) - fresh.sizes[1];
            reference::for_each_element(fresh.sizes, [&](const Dims& at) {
              reference::put(to[which], slot_of(to[which], table, i, {at[0], first + at[1], at[2]}),
                             get(fresh, at));
            });
          }
        }
      });
}

}  // namespace tilewright::fuzz
