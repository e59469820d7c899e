// The fuzz target. Every call must give the reference's result, or a clean error.

#include "trial.hpp"

namespace tilewright::fuzz {
namespace {

using reference::Number;
using Views = Trial::Views;

void copy_values(const TensorView& from, const TensorView& to) {
  reference::map([](auto x) { return x[0]; }, {&from, 1}, to);
}

int axis_of(int64_t dim, const TensorView& x) {
  return static_cast<int>(dim < 0 ? dim + std::max(x.rank(), 1) : dim);
}

TensorView at_least_1d(const TensorView& view) {
  return view.rank() == 0 ? unsqueeze(view, 0) : view;
}

void try_copy(Trial& trial) {
  const Dims sizes = trial.shape(0, 8);
  const TensorView x = trial.tensor(trial.dtype(), trial.broadcastable(sizes));
  const TensorView out = trial.tensor(trial.flip() ? x.dtype : trial.dtype(), sizes);
  const bool scales = trial.flip();
  trial.verify(
      {out}, 0, [&] { scales ? scale(x, 3, 2, out) : copy(x, out); },
      [&](const Views& to) {
        reference::map([&](auto v) { return scales ? 3 * v[0] + 2 : v[0]; }, {&x, 1}, to[0]);
      });
}

// The values are so small that every dtype holds the results exactly.
void try_elementwise(Trial& trial) {
  const Op op =
      std::array{Op::add, Op::mul, Op::maximum, Op::lt, Op::where, Op::relu}[trial.below(6)];
  const Dims sizes = trial.shape(0, 8);
  const DType dtype = trial.dtype();
  Views inputs;
  for (int count = trial.below(5); count > 0; --count) {
    const DType own = op == Op::where && inputs.empty() ? DType::boolean
                      : trial.flip()                    ? trial.dtype()
                                                        : dtype;
    inputs.push_back(trial.tensor(own, trial.flip() ? trial.broadcastable(sizes) : sizes));
  }
  const TensorView out = trial.tensor(dtype, sizes);
  const auto formula = [&](std::span<const Number> values) {
    if (op != Op::add && op != Op::mul)
      return reference::compute(op, false, values[0], values[1], values[2]);
    Number total = values[0];
    bool is_bool = inputs[0].dtype == DType::boolean;
    for (std::size_t i = 1; i < inputs.size(); ++i) {
      is_bool = is_bool && inputs[i].dtype == DType::boolean;
      total = reference::compute(op, false, total, values[i], 0);
      if (is_bool) total = total != 0;
    }
    return total;
  };
  trial.verify(
      {out}, 0, [&] { apply(op, std::vector<Operand>(inputs.begin(), inputs.end()), out); },
      [&](const Views& to) { reference::map(formula, inputs, to[0]); });
}

// A 1-D index, repeated over the other axes.
TensorView spread(TensorView index, int axis, const Dims& sizes) {
  index = at_least_1d(index);
  while (index.rank() < sizes.size() - axis) index = unsqueeze(index, index.rank());
  return broadcast_to(index, sizes);
}

void try_indexing(Trial& trial) {
  const Dims table = trial.shape(1, 8);
  const int chosen = trial.below(table.size());
  const int64_t dim = trial.number(chosen);
  Dims sizes = table;
  sizes[chosen] = trial.size();
  const bool by_slices = trial.flip();
  const TensorView x = trial.tensor(trial.dtype(), table, 1);
  const TensorView index = trial.indices(by_slices ? Dims{sizes[chosen]} : sizes, table[chosen]);
  const TensorView values = trial.tensor(x.dtype, sizes, 1);
  const auto each_index = [&] {
    return by_slices ? spread(index, axis_of(dim, x), at_least_1d(values).sizes)
                     : at_least_1d(index);
  };
  if (trial.flip()) {
    return trial.verify(
        {values}, 0,
        [&] { (by_slices ? index_select : gather)(x, dim, index, values, default_context()); },
        [&](const Views& to) {
          reference::gather(at_least_1d(x), axis_of(dim, x), each_index(), at_least_1d(to[0]));
        });
  }
  const auto reduce = static_cast<Reduce>(trial.below(by_slices ? 2 : 7));
  const TensorView out = trial.flip() ? x : trial.tensor(x.dtype, table);
  trial.verify(
      {out}, 0.01,
      [&] {
        if (!by_slices) return scatter(x, dim, index, values, out, reduce);
        (reduce == Reduce::sum ? index_add : index_copy)(x, dim, index, values, out,
                                                         default_context());
      },
      [&](const Views& to) {
        reference::scatter(at_least_1d(x), axis_of(dim, x), each_index(), at_least_1d(values),
                           at_least_1d(to[0]), reduce);
      });
}

void try_slices(Trial& trial) {
  const Dims table = trial.shape(1, 4);
  const int chosen = trial.below(table.size());
  const int64_t dim = trial.number(chosen);
  const Slice part{trial.number(trial.below(5) - 2), trial.number(99),
                   trial.number(1 + trial.below(3))};
  Dims sizes = table;
  sizes[chosen] = trial.below(8);
  const bool selects = trial.flip();
  if (selects) {
    std::copy(table.begin() + chosen + 1, table.end(), sizes.begin() + chosen);
    sizes = drop_last(sizes, 1);
  }
  const TensorView x = trial.tensor(trial.dtype(), table);
  const TensorView src = trial.tensor(x.dtype, sizes);
  const TensorView out = trial.flip() ? x : trial.tensor(x.dtype, table);
  trial.verify(
      {out}, 0,
      [&] {
        selects ? select_scatter(x, src, dim, *part.start, out)
                : slice_scatter(x, src, dim, part, out);
      },
      [&](const Views& to) {
        const int axis = axis_of(dim, x);
        const int64_t first =
            std::max<int64_t>(*part.start + (*part.start < 0 ? x.sizes[axis] : 0), 0);
        copy_values(x, to[0]);
        copy_values(src, selects ? select(to[0], axis, first)
                                 : slice(to[0], axis, first, src.sizes[axis], part.step));
      });
}

void try_nll_loss(Trial& trial) {
  const Dims samples = trial.shape(1, 3);
  Dims sizes{samples[0], trial.size()};
  for (int axis = 1; axis < samples.size(); ++axis) sizes.push_back(samples[axis]);
  const TensorView x = trial.tensor(trial.narrow_float(), sizes);
  const TensorView target = trial.indices(samples, sizes[1]);
  NllLossOptions options{
      {}, trial.number(trial.below(3) - 1), static_cast<LossReduction>(trial.below(4))};
  if (trial.flip()) options.weight = trial.tensor(x.dtype, {sizes[1]});
  const TensorView out =
      trial.tensor(x.dtype, options.reduction == LossReduction::none ? samples : Dims{});
  trial.verify(
      {out}, 0.01, [&] { nll_loss(x, target, out, options); },
      [&](const Views& to) {
        const TensorView scores = x.rank() == 1 ? unsqueeze(x, 0) : x;
        reference::nll_loss(scores, at_least_1d(target), to[0], trial.scratch(scores.sizes),
                            options);
      });
}

}  // namespace
}  // namespace tilewright::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  using namespace tilewright::fuzz;
  constexpr std::array kTrials{try_copy,      try_elementwise, try_indexing,  try_slices,
                               try_nll_loss,  try_matmul,      try_attention, try_batched_attention,
                               try_append_kv, try_linear,      try_experts,   try_norm,
                               try_softmax,   try_rope};
  Trial trial({bytes, size});
  try {
    kTrials[trial.below(kTrials.size())](trial);
  } catch (const TooLarge&) {
    return 0;
  }
  return 0;
}
