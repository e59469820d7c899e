// The plans behind tilewright/matmul.hpp. Each has one result.
#pragma once

#include "ops/plan.hpp"

namespace tilewright {

Plan plan_matmul(const TensorView& a, const TensorView& b, const Out& out, const Context& context);
Plan plan_linear(const TensorView& x, const TensorView& weight,
                 const std::optional<TensorView>& bias, const Out& out, const Context& context);

}  // namespace tilewright
