#include <cstring>

#include "gpu/layout.hpp"
#include "gpu/plans.hpp"

namespace tilewright::gpu {
namespace {

// A scatter's updates. If they are one number, the view has no data.
struct Updates {
  explicit Updates(const ScatterProblem& problem) : view(problem.access.values) {
    if (view.device == device_of(problem)) return;
    std::memcpy(&constant, data_of(view), size_of(view.dtype));
    view.storage = nullptr;
  }

  TensorView view;
  std::uint64_t constant = 0;
};

// `sizes`, with the table's size along the indexed axis.
Dims destinations_of(const ScatterProblem& problem, Dims sizes) {
  sizes[problem.access.dim] = problem.check.bound;
  return sizes;
}

// The passes of a TotalsJob.
class Totals {
 public:
  // Unless they are `apart`, the totals are the table, and open() and close() do nothing.
  Totals(const ScatterProblem& problem, Queue& queue, bool is_apart, bool has_keys = false)
      : queue_(queue), totals_(problem.access.table), is_apart_(is_apart) {
    const auto& [table, index, values, dim] = problem.access;
    const Dims sizes = destinations_of(problem, index.sizes);
    if (is_apart) totals_ = scratch_tensor(queue, compute_type(table.dtype), sizes);
    const TensorView counts =
        problem.reduce == Reduce::mean ? scratch_tensor(queue, DType::i32, sizes) : totals_;
    const Updates updates(problem);
    const std::array starts{first_entry(table, dim), first_entry(totals_, dim),
                            first_entry(counts, dim)};
    const std::array views{&updates.view, &starts[0], &index, &starts[1], &starts[2]};
    const Loops loops(index.sizes, views);
    job_ = {loops.walk(),
            loops.operand(0),
            loops.operand(1),
            loops.operand(2),
            loops.operand(3),
            loops.operand(4),
            problem.check.bound,
            byte_stride(table, dim),
            byte_stride(totals_, dim),
            byte_stride(counts, dim),
            updates.constant,
            queue.fault(),
            TotalsJob::Pass::open,
            static_cast<int32_t>(problem.reduce),
            has_keys ? 1 : 0,
            0};
  }

  const TensorView& view() const { return totals_; }

  void open() {
    if (is_apart_) launch(TotalsJob::Pass::open);
  }
  void join() { launch(TotalsJob::Pass::join); }
  void close() {
    if (static_cast<Reduce>(job_.reduce) == Reduce::mean) launch(TotalsJob::Pass::count);
    if (is_apart_) launch(TotalsJob::Pass::close);
  }

 private:
  void launch(TotalsJob::Pass pass) {
    job_.pass = pass;
    queue_.launch(job_);
  }

  Queue& queue_;
  TensorView totals_;
  bool is_apart_;
  TotalsJob job_{};
};

// The passes of a ScatterJob, on parts that keep within the queue's limits.
class Lists {
 public:
  Lists(const ScatterProblem& problem, const TensorView& table, Reduce reduce, Queue& queue)
      : queue_(queue),
        // Without a reduction there are no lists, and no thread takes long.
        limits_(reduce == Reduce::none ? ScatterLimits{} : queue.scatter_limits()),
        dim_(problem.access.dim),
        reduce_(reduce) {
    const TensorView& index = problem.access.index;
    const Updates updates(problem);
    const Dims distinct = distinct_sizes(index);
    const TensorView heads = scratch_tensor(queue, DType::i32, destinations_of(problem, distinct));
    const TensorView links =
        scratch_tensor(queue, DType::i64, reduce == Reduce::none ? Dims{} : distinct);
    TensorView position{nullptr, 0, DType::u8, queue.device, index.sizes, index.sizes};
    std::ranges::fill(position.strides, 0);
    position.strides[dim_] = 1;
    whole_ = {updates.view, first_entry(table, dim_), index, first_entry(heads, dim_), links,
              position};

    job_.bound = problem.check.bound;
    job_.table_stride = byte_stride(table, dim_);
    job_.heads_stride = byte_stride(heads, dim_);
    job_.values_stride = byte_stride(updates.view, dim_);
    job_.links_stride = reduce == Reduce::none ? 0 : byte_stride(links, dim_);
    job_.constant = updates.constant;
    job_.fault = queue.fault();
    job_.reduce = static_cast<int32_t>(reduce);
  }

  void apply() { apply_in_halves(whole_); }

 private:
  using Views = std::array<TensorView, 6>;  // In the order of the job's operands.
  static constexpr int kValues = 0, kTable = 1, kIndex = 2;

  // The lists are made once for all the lines along which the index repeats.
  Dims distinct_sizes(const TensorView& index) const {
    Dims sizes = without_repeats(index).sizes;
    sizes[dim_] = index.sizes[dim_];
    return sizes;
  }

  // Negative if the part is small enough.
  int axis_to_cut(Dims sizes) const {
    if (sizes[dim_] > limits_.list) return dim_;
    if (element_count(sizes) <= limits_.updates) return -1;
    sizes[dim_] = 1;
    const auto* longest = std::ranges::max_element(sizes);
    return *longest > 1 ? static_cast<int>(longest - sizes.begin()) : -1;
  }

  void apply_in_halves(const Views& views) {
    const int axis = axis_to_cut(views[kIndex].sizes);
    if (axis < 0) return launch_passes(views);
    const int64_t size = views[kIndex].sizes[axis];
    for (const Range half : {Range{0, size / 2}, Range{size / 2, size}}) {
      Views part = views;
      for (TensorView& view : part) {
        if (view.sizes[axis] > 1) view = slice(view, axis, half.begin, half.size());
      }
      apply_in_halves(part);
    }
  }

  void launch_passes(const Views& part) {
    using Pass = ScatterJob::Pass;
    const std::array views{&part[0], &part[1], &part[2], &part[3], &part[4], &part[5]};
    const std::array operands{&job_.values, &job_.table, &job_.index,
                              &job_.heads,  &job_.links, &job_.position};
    const TensorView& index = part[kIndex];
    for (const Pass pass : {Pass::clear, Pass::link, Pass::sort, Pass::apply}) {
      if (pass == Pass::sort && reduce_ == Reduce::none) continue;
      Loops loops(pass == Pass::apply ? index.sizes : distinct_sizes(index), views);
      const bool moves_rows = pass == Pass::apply && reduce_ == Reduce::none;
      job_.size = moves_rows ? loops.widen_items(kValues, kTable, job_.table_stride)
                             : size_of(part[kTable].dtype);
      job_.walk = loops.walk();
      for (int i = 0; i < std::ssize(operands); ++i) *operands[i] = loops.operand(i);
      job_.pass = pass;
      job_.longest_list = reduce_ == Reduce::none ? 0 : index.sizes[dim_];
      queue_.launch(job_);
    }
  }

  Queue& queue_;
  ScatterLimits limits_;
  int dim_;
  Reduce reduce_;
  Views whole_;
  ScatterJob job_{};
};

bool has_updates(const ScatterProblem& problem) {
  return element_count(problem.access.index.sizes) > 0;
}

}  // namespace

const char* refuse_scatter(const ScatterProblem& problem) {
  const bool is_long =
      has_updates(problem) && problem.access.index.sizes[problem.access.dim] > INT32_MAX;
  return is_long ? "index must be shorter than 2^31 along dim" : nullptr;
}

// A product would need a loop of compare-and-swap, whose time grows with the square of the threads
// that meet at one element.
const char* refuse_atomics(const ScatterProblem& problem) {
  if (problem.order != Order::any) return "the updates must be allowed in any order";
  return problem.reduce == Reduce::prod ? "no atomic multiplies" : refuse_scatter(problem);
}

void scatter_in_order(const ScatterProblem& problem, Queue& queue) {
  const auto& [table, index, values, dim] = problem.access;
  const Reduce reduce = problem.reduce;
  copy_within(queue, problem.initial, table);
  if (!has_updates(problem)) return;
  // Such results must not be rounded or divided between the parts of a list.
  const bool ends_late = reduce == Reduce::mean || (reduce != Reduce::none && is_half(table.dtype));
  if (!ends_late || index.sizes[dim] <= queue.scatter_limits().list)
    return Lists(problem, table, reduce, queue).apply();
  Totals totals(problem, queue, /*is_apart=*/true);
  totals.open();
  Lists(problem, totals.view(), reduce == Reduce::mean ? Reduce::sum : reduce, queue).apply();
  totals.close();
}

void scatter_by_atomics(const ScatterProblem& problem, Queue& queue) {
  const DType dtype = problem.access.table.dtype;
  const Reduce reduce = problem.reduce;
  copy_within(queue, problem.initial, problem.access.table);
  if (!has_updates(problem)) return;
  const bool has_keys = is_floating(dtype) && (reduce == Reduce::amin || reduce == Reduce::amax);
  const bool is_widened = reduce != Reduce::none && dtype != compute_type(dtype);
  Totals totals(problem, queue, has_keys || is_widened || reduce == Reduce::mean, has_keys);
  totals.open();
  totals.join();
  totals.close();
}

}  // namespace tilewright::gpu
