// The plans behind tilewright/rows.hpp. Each has one result. For Plan::place_input, x is input 0,
// and cos and sin are 1 and 2.
#pragma once

#include "ops/plan.hpp"
#include "tilewright/rows.hpp"

namespace tilewright {

Plan plan_rms_norm(const TensorView& x, const std::optional<TensorView>& weight, double eps,
                   const Out& out, const Context& context);
Plan plan_layer_norm(const TensorView& x, const std::optional<TensorView>& weight,
                     const std::optional<TensorView>& bias, double eps, const Out& out,
                     const Context& context);

Plan plan_softmax(const TensorView& x, std::int64_t dim, const Out& out, const Context& context);
Plan plan_log_softmax(const TensorView& x, std::int64_t dim, const Out& out,
                      const Context& context);

Plan plan_rope(const TensorView& x, const TensorView& cos, const TensorView& sin, bool interleaved,
               const Out& out, const Context& context);

}  // namespace tilewright
