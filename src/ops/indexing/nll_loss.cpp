#include "ops/arguments.hpp"
#include "ops/indexing/problem.hpp"

namespace tilewright {
namespace {

void run(Arguments& check, const TensorView& x, const TensorView& target, const TensorView& losses,
         const NllLossOptions& options, bool is_backward, Context& context) {
  check.input("x", x);
  check.floating("x", x);
  if (x.rank() == 0) check.fail("x must be [samples, classes, ...] or [classes], got ", x.sizes);
  if (options.reduction > LossReduction::sum) {
    check.fail("reduction must be a LossReduction, got ", static_cast<int>(options.reduction));
  }
  const TensorView scores = x.rank() == 1 ? x : transpose(x, 0, 1);
  const int64_t classes = scores.sizes[0];
  check.input("target", target);
  check.index_dtype("target", target);
  check.sizes("target", target, {scores.sizes.begin() + 1, scores.sizes.end()});
  if (options.weight) {
    check.input("weight", *options.weight);
    check.dtype("weight", *options.weight, x.dtype);
    check.sizes("weight", *options.weight, {classes});
  }
  const Dims loss_sizes = options.reduction == LossReduction::none ? target.sizes : Dims{};
  if (is_backward) {
    check.input("grad_output", losses);
    check.dtype("grad_output", losses, x.dtype);
    check.sizes("grad_output", losses, loss_sizes);
    check.output("out", x, x.dtype, x.sizes);
  } else {
    check.output("out", losses, x.dtype, loss_sizes);
  }
  const TensorView& written = is_backward ? x : losses;
  const bool overlaps = may_overlap(x, losses) || may_overlap(written, target) ||
                        (options.weight && may_overlap(written, *options.weight));
  check.backend().nll_loss.run({scores,
                                losses,
                                {check.op(), target, classes, options.ignore_index},
                                options,
                                is_backward,
                                overlaps},
                               context);
}

}  // namespace

void nll_loss(const TensorView& x, const TensorView& target, const TensorView& out,
              const NllLossOptions& options, Context& context) {
  Arguments check("nll_loss");
  run(check, x, target, out, options, false, context);
}

void nll_loss_backward(const TensorView& grad_output, const TensorView& target,
                       const TensorView& grad_x, const NllLossOptions& options, Context& context) {
  Arguments check("nll_loss_backward");
  run(check, grad_x, target, grad_output, options, true, context);
}

}  // namespace tilewright
