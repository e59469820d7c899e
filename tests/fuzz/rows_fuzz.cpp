#include "trial.hpp"

namespace tilewright::fuzz {

void try_norm(Trial& trial) {
  const Dims sizes = append(trial.shape(0, 4), {trial.size()});
  const TensorView x = trial.tensor(trial.narrow_float(), sizes);
  const TensorView out = trial.flip() ? x : trial.tensor(x.dtype, sizes);
  const bool is_centred = trial.flip();
  const auto vector = [&]() -> std::optional<TensorView> {
    if (trial.flip()) return std::nullopt;
    return trial.tensor(trial.narrow_float(), {sizes[sizes.size() - 1]});
  };
  const auto weight = vector();
  const auto bias = is_centred ? vector() : std::nullopt;
  const double eps = 1e-3 * static_cast<double>(trial.number(1));
  trial.verify(
      {out}, 0.01,
      [&] { is_centred ? layer_norm(x, weight, bias, eps, out) : rms_norm(x, weight, eps, out); },
      [&](const Trial::Views& to) { reference::norm(x, is_centred, weight, bias, eps, to[0]); });
}

void try_softmax(Trial& trial) {
  const Dims sizes = trial.shape(1, 8);
  const int64_t dim = trial.number(trial.below(sizes.size()));
  const TensorView x = trial.tensor(trial.narrow_float(), sizes);
  const TensorView out = trial.flip() ? x : trial.tensor(x.dtype, sizes);
  const bool is_logarithm = trial.flip();
  trial.verify(
      {out}, 0.01, [&] { (is_logarithm ? log_softmax : softmax)(x, dim, out, default_context()); },
      [&](const Trial::Views& to) {
        if (x.rank() == 0) return reference::put(to[0], {}, is_logarithm ? 0 : 1);
        reference::softmax(x, static_cast<int>(dim < 0 ? dim + x.rank() : dim), is_logarithm,
                           to[0]);
      });
}

void try_rope(Trial& trial) {
  const Dims batch = trial.shape(0, 4);
  const int64_t length = trial.size();
  const int64_t pairs = trial.number(length / (2 + trial.below(2)));
  const TensorView x = trial.tensor(trial.narrow_float(), append(batch, {length}));
  const TensorView out = trial.flip() ? x : trial.tensor(x.dtype, append(batch, {length}));
  const auto angles = [&] {
    return trial.tensor(trial.narrow_float(), append(trial.broadcastable(batch), {pairs}));
  };
  const TensorView cos = angles();
  const TensorView sin = angles();
  const bool interleaved = trial.flip();
  trial.verify(
      {out}, 0, [&] { rope(x, cos, sin, interleaved, out); },
      [&](const Trial::Views& to) {
        reference::rope(x, cos, sin, row_length(row_length(cos) == 1 ? sin : cos), interleaved,
                        to[0]);
      });
}

}  // namespace tilewright::fuzz
