#include "ops/planner.hpp"

#include "core/loop_nest.hpp"
#include "ops/elementwise/problem.hpp"

namespace tilewright {

Result Planner::result(std::string_view name, const Out& out, DType dtype, const Shape& shape,
                       std::span<const TensorView* const> like) {
  const Dims& sizes = shape.sizes();
  this->shape("the result", sizes);
  if (out) output(name, *out, dtype, sizes);
  const auto number = static_cast<int>(plan_.results_.size());
  return plan_.results_.emplace_back(
      Result{name, number, !out,
             out ? *out : TensorView{nullptr, 0, dtype, device(), sizes, strides_like(sizes, like)},
             shape});
}

void Planner::add_copy(std::string_view name, const TensorView& source, const Result& result,
                       const TensorView& part) {
  if (element_count(part.sizes) == 0) return;
  auto& step = add(&Backend::copy, CopyProblem{source, part});
  step.reads(name, step.problem.source);
  step.writes(result, step.problem.destination);
}

void Planner::finish(const Context& context) {
  plan_.op_ = op();
  plan_.device_ = device();
  const Backend& backend = backend_for(op(), device());
  for (const auto& step : plan_.steps_) {
    for (Use& use : step->uses_) {
      const TensorView& view = *use.view;
      const int64_t count = element_count(view.sizes);
      if (count == 0) continue;
      plan_.elements_ = std::min(plan_.elements_ + count, INT64_MAX / 2);
      const Range extent = extent_of(view);
      use.bytes = {(view.offset + extent.begin) * size_of(view.dtype),
                   (view.offset + extent.end) * size_of(view.dtype)};
    }
    if (!plan_.refusal_) plan_.refusal_ = step->choose_kernel(backend, context);
  }
}

}  // namespace tilewright
