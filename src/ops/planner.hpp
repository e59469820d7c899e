#pragma once

#include "core/float_mode.hpp"
#include "ops/arguments.hpp"
#include "ops/plan.hpp"

namespace tilewright {

// What an op's plan_* function works with: it checks the arguments, declares the results and adds
// the steps, in that order.
class Planner : public Arguments {
 public:
  // Calls describe(planner). The first check to fail ends it, and becomes the plan's refusal.
  template <class Describe>
  static Plan make(std::string_view op, const Context& context, const Describe& describe,
                   Quantized quantized = Quantized::refused) {
    const DefaultFloatMode mode;
    Planner planner(op, quantized);
    try {
      describe(planner);
      planner.finish(context);
    } catch (const Error& error) {
      planner.plan_.refusal_ = Refusal::of(error);
    }
    return std::move(planner.plan_);
  }

  // Checks `out`, or lays out a fresh result: in the axis order of the first view in `like` that
  // spans it, and otherwise row-major.
  Result result(std::string_view name, const Out& out, DType dtype, const Shape& shape,
                std::span<const TensorView* const> like = {});

  // A result with the dtype, shape and axis order of an argument.
  Result result_like(std::string_view name, const Out& out, const TensorView& argument) {
    return result(name, out, argument.dtype, argument, std::array{&argument});
  }

  std::span<const Result> results() const { return plan_.results_; }

  // The caller then lists the views of step.problem.
  template <class Problem, class Given, class Held = std::remove_cvref_t<Given>>
  StepOf<Problem, Held>& add(KernelTable<Problem> Backend::* table, Given&& problem) {
    auto step = std::make_unique<StepOf<Problem, Held>>(table, std::forward<Given>(problem));
    return static_cast<StepOf<Problem, Held>&>(*plan_.steps_.emplace_back(std::move(step)));
  }

  // Adds a step that copies `source`, which is checked and broadcast, to a part of a result.
  void add_copy(std::string_view name, const TensorView& source, const Result& result,
                const TensorView& part);

 private:
  using Arguments::Arguments;
  void finish(const Context& context);

  Plan plan_;
};

}  // namespace tilewright
