// The plans behind tilewright/copy.hpp and tilewright/elementwise.hpp.
#pragma once

#include <variant>

#include "ops/elementwise/graph.hpp"
#include "ops/plan.hpp"

namespace tilewright {

// A fresh result is row-major.
Plan plan_copy(const TensorView& src, const Out& out, const Context& context);
// A fresh result has x's axis order, unless either side is quantised.
Plan plan_cast(const TensorView& x, DType dtype, const Out& out, const Context& context);

// Where an output goes: to a fresh tensor of its own dtype, to one of another, or to a given one.
using Destination = std::variant<std::monostate, DType, TensorView>;

// One call of an expression. It refers to its arguments.
struct ElementwiseCall {
  std::string_view op;
  const Fused& expression;
  std::span<const Operand> inputs;
  std::span<const Destination> outputs;
};

Plan plan_elementwise(const ElementwiseCall& call, const Context& context);

// The same plan, lent for the length of a scope. Each thread keeps its recent ones, so a call with
// the layouts and numbers of an earlier one is not planned again.
class KeptPlan {
 public:
  KeptPlan(const ElementwiseCall& call, const Context& context);
  KeptPlan(const KeptPlan&) = delete;
  KeptPlan& operator=(const KeptPlan&) = delete;
  ~KeptPlan();

  Plan& operator*() const { return *plan_; }
  Plan* operator->() const { return plan_; }

  struct Slot;

 private:
  bool borrow(const ElementwiseCall& call, const Context& context);

  Slot* slot_ = nullptr;
  std::unique_ptr<Plan> unkept_;
  Plan* plan_ = nullptr;
};

}  // namespace tilewright
