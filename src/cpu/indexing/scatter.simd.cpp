// Threads share a scatter by destination: by lanes, and if those are few, by entries too. Every
// element gets its updates from one thread, in index order.

#include "core/convert.hpp"
#include "cpu/indexing/kernels.hpp"
#include "cpu/staged_output.hpp"

TW_TARGET_BEGIN
namespace {

struct Method {
  DType dtype;
  DType wide;  // Reductions of 16-bit floats accumulate in float32.
  bool is_mean;
  // Set if the boxes cover the table and bring in its initial values, from this many bytes away.
  std::optional<int64_t> initial_offset;

  bool accumulates() const { return is_mean || wide != dtype || initial_offset; }
};

// Updates one box in scratch memory, where its part of the table is compact.
class Accumulator {
 public:
  static constexpr int64_t kLongestRun = 1024;

  Accumulator(const Method& method, int64_t slots, std::byte* scratch)
      : dtype_(method.dtype),
        wide_(method.wide),
        is_mean_(method.is_mean),
        initial_offset_(method.initial_offset) {
    Carver carver(scratch);
    sums_ = carver.take<std::byte>(slots * size_of(wide_));
    counts_ = carver.take<int64_t>(is_mean_ ? slots : 0);
    spare_ = carver.take<std::byte>(spare_bytes({1, kLongestRun}));
    bytes = carver.used();
  }

  void reduce(const Box& box, Update update) {
    for_each_touched(box, update, [&](const Run& run) { load(run); });
    update.table = wide_;
    update.reduce = is_mean_ ? Reduce::sum : update.reduce;
    update_box(aim_at(sums_, size_of(wide_), box, update), update);
    if (is_mean_) {
      int64_t one = 1;
      Box ones = aim_at(reinterpret_cast<std::byte*>(counts_), sizeof(one), box, update);
      ones.start.values = reinterpret_cast<std::byte*>(&one);
      ones.rows.values = ones.columns.values = ones.steps.values = 0;
      Update counting = update;
      counting.values = counting.table = DType::i64;
      update_box(ones, counting);
    }
    for_each_touched(box, update, [&](const Run& run) { store(run); });
  }

  int64_t bytes;

 private:
  // Elements of the table that have consecutive slots.
  struct Run {
    Plane table;  // Its row stride leads to the next run, if that is known.
    int64_t slot;
    int64_t count;
  };

  // The strides of the slots, in elements. They follow the table: entries or columns innermost.
  struct Layout {
    int64_t row, column, entry;
  };

  static Layout layout_of(const Box& box, const Update& update) {
    const int64_t entries = update.entries.size();
    const bool entries_inside =
        box.columns.count == 1 || std::abs(box.entry_stride) < std::abs(box.columns.table);
    return {entries * box.columns.count, entries_inside ? entries : 1,
            entries_inside ? 1 : box.columns.count};
  }

  static Box aim_at(std::byte* slots, int64_t size, Box box, const Update& update) {
    const Layout layout = layout_of(box, update);
    box.start.table = slots;
    box.rows.table = layout.row * size;
    box.columns.table = layout.column * size;
    box.entry_stride = layout.entry * size;
    return box;
  }

  // Covers all that the updates touch: everything if they are many, and else just that, perhaps
  // more than once.
  template <class Visitor>
  void for_each_touched(const Box& box, const Update& update, Visitor visit) const {
    const Layout layout = layout_of(box, update);
    const int64_t entries = update.entries.size();
    const bool along_columns =
        layout.column == 1 && layout.entry == box.columns.count && box.columns.count > 1;
    const bool shares_index = along_columns && box.columns.index == 0;
    const bool is_dense = initial_offset_ || box.steps.count * (shares_index ? 1 : 16) >= entries;
    const auto run = [&](int64_t row, int64_t column, int64_t entry, int64_t count) {
      const int64_t stride = along_columns ? box.columns.table : box.entry_stride;
      std::byte* table = box.start.table + row * box.rows.table + column * box.columns.table +
                         entry * box.entry_stride;
      const int64_t slot = row * layout.row + column * layout.column + entry * layout.entry;
      for (int64_t at = 0; at < count; at += kLongestRun) {
        visit(Run{{table + at * stride, along_columns && is_dense ? box.entry_stride : 0, stride},
                  slot + at,
                  std::min(kLongestRun, count - at)});
      }
    };
    for (int64_t row = 0; row < box.rows.count; ++row) {
      if (is_dense) {
        for (int64_t i = 0; i < (along_columns ? entries : box.columns.count); ++i) {
          along_columns ? run(row, 0, i, box.columns.count) : run(row, i, 0, entries);
        }
        continue;
      }
      const int64_t width = shares_index ? box.columns.count : 1;
      for (int64_t step = 0; step < box.steps.count; ++step) {
        for (int64_t column = 0; column < box.columns.count; column += width) {
          const Place place =
              box.start.moved(box.rows, row).moved(box.steps, step).moved(box.columns, column);
          const int64_t entry =
              read_number<int64_t>(place.index, update.index) - update.entries.begin;
          if (entry >= 0 && entry < entries) run(row, column, entry, width);
        }
      }
    }
  }

  Plane sums_of(const Run& run) const {
    return {sums_ + run.slot * size_of(wide_), 0, size_of(wide_)};
  }

  void prefetch_later(const Plane& run, int64_t count) const {
    if (run.row_stride != 0) prefetch_bytes(run.data, 12 * run.row_stride, count * size_of(dtype_));
  }

  void load(const Run& run) const {
    Plane initial = run.table;
    initial.data += initial_offset_.value_or(0);
    prefetch_later(initial, run.count);
    transfer_tile(initial, dtype_, sums_of(run), wide_, {1, run.count}, Stores::cached, spare_);
    if (is_mean_) std::fill_n(counts_ + run.slot, run.count, 1);
  }

  void store(const Run& run) const {
    if (is_mean_)
      visit_dtype(wide_, [&]<class T>() { divide(reinterpret_cast<T*>(sums_of(run).data), run); });
    prefetch_later(run.table, run.count);
    transfer_tile(sums_of(run), wide_, run.table, dtype_, {1, run.count}, Stores::cached, spare_);
  }

  // Integers round down. The count becomes 1, so that a second visit changes nothing.
  template <class T>
  void divide(T* sums, const Run& run) const {
    for (int64_t at = 0; at < run.count; ++at) {
      const int64_t count = std::exchange(counts_[run.slot + at], 1);
      if constexpr (std::is_floating_point_v<T>) {
        sums[at] /= static_cast<T>(count);
      } else if constexpr (std::is_integral_v<T>) {
        if (count > 1) sums[at] = static_cast<T>(sums[at] / count - (sums[at] % count < 0 ? 1 : 0));
      }
    }
  }

  DType dtype_;
  DType wide_;
  bool is_mean_;
  std::optional<int64_t> initial_offset_;
  std::byte* sums_;
  int64_t* counts_;
  std::byte* spare_;
};

// Many scattered updates are best made while each part of the table passes through the cache.
bool boxes_can_initialise(const ScatterProblem& problem) {
  const auto& [table, index, values, dim] = problem.access;
  Dims covered = index.sizes;
  covered[dim] = table.sizes[dim];
  return covered == table.sizes && problem.initial.strides == table.strides &&
         4 * index.sizes[dim] >= table.sizes[dim] && !is_row_index(problem.access) &&
         (same_elements(problem.initial, table) || !may_overlap(problem.initial, table));
}

void apply_updates(const IndexedAccess& access, Reduce reduce,
                   std::optional<int64_t> initial_offset, Context& context) {
  const DType dtype = access.table.dtype;
  const Method method{dtype, is_half(dtype) && reduce != Reduce::none ? DType::f32 : dtype,
                      reduce == Reduce::mean, initial_offset};
  const bool accumulates = method.accumulates();
  const int workers = workers_for(context, access);
  const Boxes boxes(access, size_of(method.wide), workers);

  // Each part of the entries reads all indices, so there are no more parts than threads or the
  // limit on scratch memory ask for.
  constexpr int64_t kMostSlots = int64_t{2} << 20;
  const Range entries{0, access.table.sizes[access.dim]};
  const int64_t lanes = boxes.largest().count();
  int64_t part_size = ceil_div(entries.size(), ceil_div(workers, boxes.count()));
  if (accumulates) part_size = std::min(part_size, std::max<int64_t>(kMostSlots / lanes, 1));
  const int64_t parts = ceil_div(entries.size(), part_size);
  const int64_t bytes = accumulates ? Accumulator(method, part_size * lanes, nullptr).bytes : 0;
  const Scratch scratch(context, workers * bytes);

  run_tasks(context, workers, boxes.count() * parts, [&](int64_t task, int worker) {
    const Update update{
        access.index.dtype, dtype, dtype, reduce, piece(entries, part_size, task % parts),
        parts == 1};
    Box box = boxes[task / parts];
    box.start.table += update.entries.begin * box.entry_stride;
    if (!accumulates) return update_box(box, update);
    Accumulator(method, part_size * lanes, scratch.data() + worker * bytes).reduce(box, update);
  });
}

}  // namespace

void run_scatter(const ScatterProblem& problem, Context& context) {
  const IndexedAccess& access = problem.access;
  if (problem.overlaps) {
    const StagedOutput staged(access.table, context);
    ScatterProblem apart = problem;
    apart.access.table = staged.view();
    apart.overlaps = false;
    run_scatter(apart, context);
    return staged.commit();
  }
  check_indices(problem.check, context);
  const bool has_updates = element_count(access.index.sizes) > 0;
  if (has_updates && boxes_can_initialise(problem)) {
    return apply_updates(access, problem.reduce, data_of(problem.initial) - data_of(access.table),
                         context);
  }
  copy(problem.initial, access.table, context);
  if (has_updates) apply_updates(access, problem.reduce, std::nullopt, context);
}

TW_TARGET_END
