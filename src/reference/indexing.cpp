#include <map>
#include <vector>

#include "core/view.hpp"
#include "reference/reference.hpp"

namespace tilewright::reference {
namespace {

Dims redirected(Dims at, int dim, const TensorView& index) {
  at[dim] = get<int64_t>(index, at);
  return at;
}

}  // namespace

void gather(const TensorView& x, int dim, const TensorView& index, const TensorView& out) {
  for_each_element(
      out.sizes, [&](const Dims& at) { put(out, at, get<Number>(x, redirected(at, dim, index))); });
}

void scatter(const TensorView& x, int dim, const TensorView& index, const TensorView& src,
             const TensorView& out, Reduce reduce) {
  std::map<const std::byte*, std::vector<Number>> updates;
  for_each_element(index.sizes, [&](const Dims& at) {
    updates[locate(out, redirected(at, dim, index))].push_back(get<Number>(src, at));
  });
  const bool is_integer = !is_floating(x.dtype);
  const Op op = std::array{
      Op::add, Op::add, Op::mul, Op::add, Op::minimum, Op::maximum}[static_cast<int>(reduce)];
  for_each_element(out.sizes, [&](const Dims& at) {
    auto result = get<Number>(x, at);
    const std::vector<Number>& values = updates[locate(out, at)];
    for (const Number value : values)
      result = reduce == Reduce::none ? value : compute(op, is_integer, result, value, 0);
    put(out, at, result);
    if (reduce != Reduce::mean) return;
    const auto count = static_cast<Number>(values.size() + 1);
    put(out, at, is_integer ? std::floor(get<Number>(out, at) / count) : result / count);
  });
}

void nll_loss(const TensorView& x, const TensorView& target, const TensorView& out,
              const TensorView& grad_x, const NllLossOptions& options) {
  const auto weight_at = [&](const Dims& at) {
    const auto chosen = get<int64_t>(target, at);
    return chosen == options.ignore_index ? 0 : options.weight ? get(*options.weight, {chosen}) : 1;
  };
  double divisor = options.reduction == LossReduction::mean ? 0 : 1;
  if (divisor == 0)
    for_each_element(target.sizes, [&](const Dims& at) { divisor += weight_at(at); });

  for_each_element(grad_x.sizes, [&](const Dims& at) { put(grad_x, at, 0); });
  double total = 0;
  for_each_element(target.sizes, [&](const Dims& at) {
    double loss = 0;
    if (const auto chosen = get<int64_t>(target, at); chosen != options.ignore_index) {
      Dims score{at[0], chosen};
      for (int axis = 1; axis < at.size(); ++axis) score.push_back(at[axis]);
      loss = -weight_at(at) * get(x, score);
      put(grad_x, score, -weight_at(at) / divisor);
    }
    total += loss;
    if (options.reduction == LossReduction::none) put(out, at, loss);
  });
  if (options.reduction != LossReduction::none) put(out, {}, total / divisor);
}

}  // namespace tilewright::reference
