#include <cstring>

#include "gpu/layout.hpp"
#include "gpu/plans.hpp"

namespace tilewright::gpu {
namespace {

int64_t byte_stride(const TensorView& view, int axis) {
  return view.strides[axis] * size_of(view.dtype);
}

// Entry 0 of the indexed axis, which a loop nest repeats.
TensorView first_entry(const TensorView& view, int dim) { return slice(view, dim, 0, 1); }

void scatter_updates(const ScatterProblem& problem, const TensorView& table, Queue& queue) {
  const int dim = problem.access.dim;
  const TensorView& index = problem.access.index;
  TensorView values = problem.access.values;
  ScatterJob job{};
  if (values.device != queue.device) {
    std::memcpy(&job.constant, data_of(values), size_of(values.dtype));
    values.storage = nullptr;
  }

  // The lists are made once for all the lines along which the index repeats.
  Dims distinct = without_repeats(index).sizes;
  distinct[dim] = index.sizes[dim];
  Dims destinations = distinct;
  destinations[dim] = problem.check.bound;
  const TensorView heads = scratch_tensor(queue, DType::i32, destinations);
  const TensorView links =
      scratch_tensor(queue, DType::i64, problem.reduce == Reduce::none ? Dims{} : distinct);
  TensorView position{nullptr, 0, DType::u8, queue.device, index.sizes, index.sizes};
  std::ranges::fill(position.strides, 0);
  position.strides[dim] = 1;

  job.bound = problem.check.bound;
  job.table_stride = byte_stride(table, dim);
  job.heads_stride = byte_stride(heads, dim);
  job.values_stride = byte_stride(values, dim);
  job.links_stride = problem.reduce == Reduce::none ? 0 : byte_stride(links, dim);
  job.fault = queue.fault();
  job.reduce = static_cast<int32_t>(problem.reduce);

  const TensorView table_start = first_entry(table, dim);
  const TensorView heads_start = first_entry(heads, dim);
  const std::array<const TensorView*, 6> views{&values,      &table_start, &index,
                                               &heads_start, &links,       &position};
  for (const auto pass : {ScatterJob::Pass::clear, ScatterJob::Pass::link, ScatterJob::Pass::sort,
                          ScatterJob::Pass::apply}) {
    const bool is_last = pass == ScatterJob::Pass::apply;
    if (pass == ScatterJob::Pass::sort && problem.reduce == Reduce::none) continue;
    Loops loops(is_last ? index.sizes : distinct, views);
    const bool moves_rows = is_last && problem.reduce == Reduce::none;
    job.size = moves_rows ? loops.widen_items(0, 1, job.table_stride) : size_of(table.dtype);
    job.walk = loops.walk();
    const std::array operands{&job.values, &job.table, &job.index,
                              &job.heads,  &job.links, &job.position};
    for (int i = 0; i < std::ssize(operands); ++i) *operands[i] = loops.operand(i);
    job.pass = pass;
    queue.launch(job);
  }
}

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

const char* refuse_scatter(const ScatterProblem& problem) {
  const IndexedAccess& access = problem.access;
  const bool is_long =
      element_count(access.index.sizes) > 0 && access.index.sizes[access.dim] > INT32_MAX;
  return is_long ? "index must be shorter than 2^31 along dim" : nullptr;
}

void run_scatter(const ScatterProblem& problem, Queue& queue) {
  const TensorView& table = problem.access.table;
  copy_within(queue, problem.initial, table);
  if (element_count(problem.access.index.sizes) > 0) scatter_updates(problem, table, queue);
}

void run_nll_loss(const NllLossProblem& problem, Queue& queue) {
  run_loss(problem, problem.scores, problem.losses, queue);
}

}  // namespace tilewright::gpu
