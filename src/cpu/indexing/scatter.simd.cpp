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
  static constexpr int64_t kLargestPatch = 2048;

  Accumulator(const Method& method, int64_t slots, std::byte* scratch)
      : dtype_(method.dtype),
        wide_(method.wide),
        is_mean_(method.is_mean),
        initial_offset_(method.initial_offset) {
    Carver carver(scratch);
    sums_ = carver.take<std::byte>(slots * size_of(wide_));
    counts_ = carver.take<int64_t>(is_mean_ ? slots : 0);
    spare_ = carver.take<std::byte>(spare_bytes({1, kLargestPatch}));
    bytes = carver.used();
  }

  void reduce(const Box& box, Update update) {
    for_each_touched(box, update, [&](const Patch& patch) { load(patch); });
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
    for_each_touched(box, update, [&](const Patch& patch) { store(patch); });
  }

  int64_t bytes;

 private:
  // Elements of the table that have consecutive slots.
  struct Patch {
    Plane table;
    int64_t slot;
    Extent extent;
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

  // Cuts a plane of the table with consecutive slots into patches.
  template <class Visitor>
  static void cut(Plane plane, int64_t slot, Extent extent, Visitor visit) {
    const int64_t height = std::max<int64_t>(kLargestPatch / extent.columns, 1);
    for (int64_t row = 0; row < extent.rows; row += height) {
      for (int64_t column = 0; column < extent.columns; column += kLargestPatch) {
        visit(Patch{{plane.data + row * plane.row_stride + column * plane.column_stride,
                     plane.row_stride, plane.column_stride},
                    slot + row * extent.columns + column,
                    {std::min(height, extent.rows - row),
                     std::min(kLargestPatch, extent.columns - column)}});
      }
    }
  }

  template <class Visitor>
  static void for_each_patch(const Box& box, const Update& update, Visitor visit) {
    const Layout layout = layout_of(box, update);
    Extent extent{update.entries.size(), box.columns.count};
    Plane plane{box.start.table, box.entry_stride, box.columns.table};
    if (layout.entry == 1 && extent.rows > 1) {
      std::swap(extent.rows, extent.columns);
      std::swap(plane.row_stride, plane.column_stride);
    }
    if (extent.rows == 1 || plane.row_stride == extent.columns * plane.column_stride) {
      plane.row_stride = box.rows.table;
      return cut(plane, 0, {box.rows.count, extent.count()}, visit);
    }
    for (int64_t row = 0; row < box.rows.count; ++row) {
      plane.data = box.start.table + row * box.rows.table;
      cut(plane, row * layout.row, extent, visit);
    }
  }

  // Covers all that the updates touch: everything if they are many, and else just that, perhaps
  // more than once.
  template <class Visitor>
  void for_each_touched(const Box& box, const Update& update, Visitor visit) const {
    constexpr int64_t kElementsWorthOnePatch = 64;
    const Layout layout = layout_of(box, update);
    const int64_t entries = update.entries.size();
    const bool shares_index = layout.entry == box.columns.count && box.columns.index == 0;
    const int64_t width = shares_index ? box.columns.count : 1;
    const double own_steps = update.share * static_cast<double>(box.steps.count);
    if (initial_offset_ || own_steps * static_cast<double>(width + kElementsWorthOnePatch) >=
                               static_cast<double>(entries * width)) {
      return for_each_patch(box, update, visit);
    }
    for (int64_t row = 0; row < box.rows.count; ++row) {
      for (int64_t step = 0; step < box.steps.count; ++step) {
        for (int64_t column = 0; column < box.columns.count; column += width) {
          const Place place =
              box.start.moved(box.rows, row).moved(box.steps, step).moved(box.columns, column);
          const int64_t entry =
              read_number<int64_t>(place.index, update.index) - update.entries.begin;
          if (entry < 0 || entry >= entries) continue;
          cut({place.table + entry * box.entry_stride, 0, box.columns.table},
              row * layout.row + column * layout.column + entry * layout.entry, {1, width}, visit);
        }
      }
    }
  }

  Plane sums_of(const Patch& patch) const {
    return dense_plane(sums_ + patch.slot * size_of(wide_), patch.extent, size_of(wide_));
  }

  // The hardware's prefetcher loses track of short rows that lie far apart.
  void prefetch_next(const Plane& plane, Extent extent) const {
    if (plane.column_stride != size_of(dtype_) || std::abs(plane.row_stride) < 2048) return;
    for (int64_t row = extent.rows; row < 2 * extent.rows; ++row) {
      prefetch_bytes(plane.data, row * plane.row_stride, extent.columns * size_of(dtype_));
    }
  }

  void load(const Patch& patch) const {
    Plane initial = patch.table;
    initial.data += initial_offset_.value_or(0);
    prefetch_next(initial, patch.extent);
    transfer_tile(initial, dtype_, sums_of(patch), wide_, patch.extent, Stores::cached, spare_);
    if (is_mean_) std::fill_n(counts_ + patch.slot, patch.extent.count(), 1);
  }

  void store(const Patch& patch) const {
    if (is_mean_) {
      visit_dtype(wide_,
                  [&]<class T>() { divide(reinterpret_cast<T*>(sums_of(patch).data), patch); });
    }
    prefetch_next(patch.table, patch.extent);
    transfer_tile(sums_of(patch), wide_, patch.table, dtype_, patch.extent, Stores::cached, spare_);
  }

  // Integers round down. The count becomes 1, so that a second visit changes nothing.
  template <class T>
  void divide(T* sums, const Patch& patch) const {
    for (int64_t at = 0; at < patch.extent.count(); ++at) {
      const int64_t count = std::exchange(counts_[patch.slot + at], 1);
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

// A thread finds any part of a table this small in its own cache.
bool is_small_table(const TensorView& table) {
  return element_count(table.sizes) * size_of(table.dtype) <= 1 << 20;
}

// Many scattered updates are best made while each part of the table passes through the cache.
bool boxes_can_initialise(const ScatterProblem& problem) {
  const auto& [table, index, values, dim] = problem.access;
  const bool widens = is_half(table.dtype) && problem.reduce != Reduce::none;
  const bool lanes_are_compact =
      table.strides[dim] == 1 &&
      !exceeds_cache(2 * element_count(table.sizes) * size_of(table.dtype));
  if (!widens && (is_small_table(table) || lanes_are_compact || is_row_index(problem.access)))
    return false;
  Dims covered = index.sizes;
  covered[dim] = table.sizes[dim];
  return covered == table.sizes && problem.initial.strides == table.strides &&
         4 * index.sizes[dim] >= table.sizes[dim] &&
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
  const bool is_worth_parting = !is_small_table(access.table) || boxes.largest().columns >= 64;
  int64_t part_size =
      ceil_div(entries.size(), is_worth_parting ? ceil_div(workers, boxes.count()) : 1);
  if (accumulates) part_size = std::min(part_size, std::max<int64_t>(kMostSlots / lanes, 1));
  const int64_t parts = ceil_div(entries.size(), part_size);
  const int64_t bytes = accumulates ? Accumulator(method, part_size * lanes, nullptr).bytes : 0;
  const Scratch scratch(context, workers * bytes);

  run_tasks_by_region(context, workers, boxes.count() * parts, [&](int64_t task, int worker) {
    const Update update{access.index.dtype,
                        dtype,
                        dtype,
                        reduce,
                        piece(entries, part_size, task % parts),
                        1.0 / static_cast<double>(parts)};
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
