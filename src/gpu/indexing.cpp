// Gather and nll_loss.

#include "gpu/layout.hpp"
#include "gpu/plans.hpp"

namespace tilewright::gpu {
namespace {

void run_loss(const NllLossProblem& problem, const TensorView& scores, const TensorView& losses,
              Queue& queue) {
  const NllLossOptions& options = problem.options;
  const TensorView& target = problem.target.index;
  const TensorView first_class = select(scores, 0, 0);
  const std::array views{&target, &first_class, &losses};
  const bool is_empty = element_count(target.sizes) == 0;
  const Loops loops(is_empty ? Dims{} : target.sizes, views);
  LossJob job{loops.walk(),
              loops.operand(0),
              loops.operand(1),
              loops.operand(2),
              options.weight ? address(data_of(*options.weight)) : 0,
              options.weight ? byte_stride(*options.weight, 0) : 0,
              byte_stride(scores, 0),
              scores.sizes[0],
              options.ignore_index,
              address(queue.scratch(2 * sizeof(double) * LossJob::kMostBlocks)),
              queue.fault(),
              LossJob::Pass::sum,
              static_cast<int32_t>(options.reduction),
              problem.is_backward ? 1 : 0,
              0};
  if (is_empty) job.walk.count = 0;
  job.blocks =
      static_cast<int32_t>(std::clamp<int64_t>(job.walk.count / 1024, 1, LossJob::kMostBlocks));
  const auto launch = [&](LossJob::Pass pass) {
    job.pass = pass;
    queue.launch(job);
  };
  if (!problem.is_backward || options.reduction == LossReduction::mean) {
    launch(LossJob::Pass::sum);
    if (options.reduction != LossReduction::none) launch(LossJob::Pass::total);
  }
  if (!problem.is_backward) return;
  fill_with_zeros(queue, scores);
  launch(LossJob::Pass::gradient);
}

}  // namespace

void run_gather(const GatherProblem& problem, Queue& queue) {
  const IndexedAccess& access = problem.access;
  const TensorView& values = access.values;
  const TensorView table = first_entry(access.table, access.dim);
  const std::array views{&values, &table, &access.index};
  Loops loops(values.sizes, views);
  const int64_t size = loops.widen_items(0, 1, byte_stride(access.table, access.dim));
  queue.launch(GatherJob{loops.walk(), loops.operand(0), loops.operand(1), loops.operand(2),
                         problem.check.bound, byte_stride(access.table, access.dim), queue.fault(),
                         size});
}

void run_nll_loss(const NllLossProblem& problem, Queue& queue) {
  run_loss(problem, problem.scores, problem.losses, queue);
}

}  // namespace tilewright::gpu
