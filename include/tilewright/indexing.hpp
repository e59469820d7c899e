// Gather, scatter and their relatives, with PyTorch's shape rules. Indices are int32 or int64; one
// that is out of range throws IndexError before anything is written. A negative dim counts from
// the end. Where a function takes x and out of one shape, out may be x itself.
#pragma once

#include <optional>

#include "tilewright/context.hpp"
#include "tilewright/scalar.hpp"

namespace tilewright {

/// How a scatter joins updates with the element that is there. They are applied in index order.
enum class Reduce : std::uint8_t { none, sum, prod, mean, amin, amax };

/// out[i, j] = x[index[i, j], j] for dim 0, and likewise for the others. out has index's shape.
void gather(const TensorView& x, std::int64_t dim, const TensorView& index, const TensorView& out,
            Context& context = default_context());

/// out = x, then out[index[i, j], j] = src[i, j] for dim 0, and likewise for the others.
void scatter(const TensorView& x, std::int64_t dim, const TensorView& index, const Operand& src,
             const TensorView& out, Reduce reduce = Reduce::none,
             Context& context = default_context());

/// The slices of x along dim that a 1-D index names.
void index_select(const TensorView& x, std::int64_t dim, const TensorView& index,
                  const TensorView& out, Context& context = default_context());

/// out = x, with slice index[i] replaced by slice i of src.
void index_copy(const TensorView& x, std::int64_t dim, const TensorView& index,
                const TensorView& src, const TensorView& out, Context& context = default_context());

/// out = x, with slice i of src added to slice index[i].
void index_add(const TensorView& x, std::int64_t dim, const TensorView& index,
               const TensorView& src, const TensorView& out, Context& context = default_context());

/// As scatter and index_add, but in any order, so that a GPU may use atomics. Any duplicate may
/// win, and a sum's last bits may change between runs.
void scatter_unordered(const TensorView& x, std::int64_t dim, const TensorView& index,
                       const Operand& src, const TensorView& out, Reduce reduce = Reduce::none,
                       Context& context = default_context());
void index_add_unordered(const TensorView& x, std::int64_t dim, const TensorView& index,
                         const TensorView& src, const TensorView& out,
                         Context& context = default_context());

/// out = x, with one slice along dim replaced by src, which lacks that axis.
void select_scatter(const TensorView& x, const TensorView& src, std::int64_t dim,
                    std::int64_t index, const TensorView& out,
                    Context& context = default_context());

/// As in Python, but the step is positive.
struct Slice {
  std::optional<std::int64_t> start{};
  std::optional<std::int64_t> end{};
  std::int64_t step = 1;
};

/// out = x, with a run of slices along dim replaced by src.
void slice_scatter(const TensorView& x, const TensorView& src, std::int64_t dim, const Slice& part,
                   const TensorView& out, Context& context = default_context());

enum class LossReduction : std::uint8_t { none, mean, sum };

struct NllLossOptions {
  std::optional<TensorView> weight{};  ///< [classes], in x's dtype.
  std::int64_t ignore_index = -100;
  LossReduction reduction = LossReduction::mean;
};

/// The negative log likelihood of x [samples, classes, ...] or [classes] at the classes in target.
/// out has target's shape, or no dimensions if it is reduced.
void nll_loss(const TensorView& x, const TensorView& target, const TensorView& out,
              const NllLossOptions& options = {}, Context& context = default_context());

/// Fills grad_x, which has x's shape, from the gradient of nll_loss's result.
void nll_loss_backward(const TensorView& grad_output, const TensorView& target,
                       const TensorView& grad_x, const NllLossOptions& options = {},
                       Context& context = default_context());

}  // namespace tilewright
