// The plans behind tilewright/indexing.hpp. Each has one result.
#pragma once

#include "ops/indexing/problem.hpp"
#include "ops/plan.hpp"
#include "tilewright/indexing.hpp"

namespace tilewright {

Plan plan_gather(const TensorView& x, std::int64_t dim, const TensorView& index, const Out& out,
                 const Context& context);
Plan plan_index_select(const TensorView& x, std::int64_t dim, const TensorView& index,
                       const Out& out, const Context& context);

Plan plan_scatter(const TensorView& x, std::int64_t dim, const TensorView& index,
                  const Operand& src, Reduce reduce, Order order, const Out& out,
                  const Context& context);
Plan plan_index_copy(const TensorView& x, std::int64_t dim, const TensorView& index,
                     const TensorView& src, const Out& out, const Context& context);
Plan plan_index_add(const TensorView& x, std::int64_t dim, const TensorView& index,
                    const TensorView& src, Order order, const Out& out, const Context& context);

Plan plan_select_scatter(const TensorView& x, const TensorView& src, std::int64_t dim,
                         std::int64_t index, const Out& out, const Context& context);
Plan plan_slice_scatter(const TensorView& x, const TensorView& src, std::int64_t dim,
                        const Slice& part, const Out& out, const Context& context);

Plan plan_nll_loss(const TensorView& x, const TensorView& target, const NllLossOptions& options,
                   const Out& out, const Context& context);
// x gives the result its layout, and is not read.
Plan plan_nll_loss_backward(const TensorView& grad_output, const TensorView& x,
                            const TensorView& target, const NllLossOptions& options, const Out& out,
                            const Context& context);

}  // namespace tilewright
