// Matrix products, with every kind of weights.

#include <cstdlib>

#include "trial.hpp"

namespace tilewright::fuzz {
namespace {

using Views = Trial::Views;

// Rows of whole elements, for weights of any float dtype or block format.
struct WeightsKind {
  explicit WeightsKind(Trial& trial)
      : dtype(trial.flip() ? trial.narrow_float() : trial.block_format()),
        elements(is_quantized(dtype) ? trial.below(3) : trial.size()),
        k(elements * values_in(dtype)),
        is_packed(trial.flip()) {}

  // Calls product(weights). The reference has no say on quantised weights, so those must give the
  // same values whether they are packed or not.
  template <class Product>
  void run(Trial& trial, const TensorView& weights, const TensorView& out,
           const Product& product) const {
    if (!is_packed) return product(weights);
    if (std::ranges::any_of(weights.sizes, [](int64_t size) { return size > 1 << 20; }))
      throw TooLarge();
    const Packed packed = pack(weights);
    product(packed);
    if (!is_quantized(weights.dtype) || trial.has_shared_memory() || element_count(out.sizes) == 0)
      return;
    const TensorView first = trial.scratch(out.sizes);
    copy(out, first);
    product(weights);
    reference::for_each_element(out.sizes, [&](const Dims& at) {
      const double value = reference::get(out, at);
      if (value != reference::get(first, at) && !std::isnan(value)) std::abort();
    });
  }

  DType dtype;
  int64_t elements, k;
  bool is_packed;
};

// The reference takes matrices alone.
void expect_product(const TensorView& a, const TensorView& b, std::optional<TensorView> bias,
                    Epilogue epilogue, TensorView result) {
  for (std::optional<TensorView>* added : {&bias, &epilogue.residual}) {
    if (!*added) continue;
    *added = broadcast_to(**added, result.sizes);
    if (b.rank() == 1) *added = unsqueeze(**added, result.rank());
  }
  if (b.rank() == 1) result = unsqueeze(result, result.rank());
  if (a.rank() == 1) result = unsqueeze(result, result.rank() - 1);
  reference::matmul(a.rank() == 1 ? unsqueeze(a, 0) : a, b.rank() == 1 ? unsqueeze(b, 1) : b, bias,
                    result, epilogue);
}

}  // namespace

void try_matmul(Trial& trial) {
  const Dims batch = trial.shape(0, 3);
  const int64_t m = trial.size(), n = trial.size(), k = trial.size();
  const TensorView a =
      trial.tensor(trial.narrow_float(), append(trial.broadcastable(batch), {m, k}));
  const TensorView b = trial.tensor(a.dtype, append(trial.broadcastable(batch), {k, n}));
  const TensorView out = trial.tensor(a.dtype, append(batch, {m, n}));
  trial.verify(
      {out}, 0.01, [&] { matmul(a, b, out); },
      [&](const Views& to) { expect_product(a, b, {}, {}, to[0]); });
}

void try_linear(Trial& trial) {
  const Dims rows = trial.shape(0, 3);
  const int64_t n = trial.size();
  const WeightsKind kind(trial);
  const TensorView x = trial.tensor(trial.narrow_float(), append(rows, {kind.k}));
  const TensorView weight = trial.tensor(kind.dtype, {n, kind.elements});
  const TensorView out = trial.tensor(x.dtype, append(rows, {n}));
  const auto addend = [&]() -> std::optional<TensorView> {
    if (trial.flip()) return std::nullopt;
    return trial.tensor(trial.narrow_float(), trial.broadcastable(append(rows, {n})));
  };
  const auto bias = addend();
  const Epilogue epilogue{static_cast<Activation>(trial.below(6)), addend()};
  const auto product = [&](const Weights& given) { linear(x, given, bias, epilogue, out); };
  trial.verify(
      {out}, 0.01, [&] { kind.run(trial, weight, out, product); },
      [&](const Views& to) {
        expect_product(x, weight.rank() == 2 ? transpose(weight, 0, 1) : weight, bias, epilogue,
                       to[0]);
      });
}

void try_experts(Trial& trial) {
  const int64_t count = trial.below(4), tokens = trial.size(), chosen = trial.below(4),
                n = trial.size();
  const WeightsKind kind(trial);
  const TensorView x = trial.tensor(
      trial.narrow_float(), trial.flip() ? Dims{tokens, kind.k} : Dims{tokens, chosen, kind.k});
  const TensorView weights = trial.tensor(kind.dtype, {count, n, kind.elements});
  const TensorView experts = trial.indices({tokens, chosen}, count);
  const TensorView out = trial.tensor(x.dtype, {tokens, chosen, n});
  const auto product = [&](const Weights& given) { linear_experts(x, given, experts, out); };
  trial.verify(
      {out}, 0.01, [&] { kind.run(trial, weights, out, product); },
      [&](const Views& to) { reference::linear_experts(x, weights, experts, to[0]); });
}

}  // namespace tilewright::fuzz
