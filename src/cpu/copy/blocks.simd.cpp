// Copies to and from quantised blocks.

#include "core/view.hpp"
#include "cpu/copy/kernels.hpp"
#include "cpu/threads/parallel.hpp"
#include "cpu/tile/rows.hpp"

TW_TARGET_BEGIN

void copy_blocks(const CopyProblem& problem, Context& context) {
  constexpr int64_t kPiece = 4096;  // Values in one step, so that a long row is shared too.
  const TensorView& to = problem.destination;
  const int last = to.rank() - 1;
  const int64_t length = row_length(to);
  const Dims pieces = append(drop_last(to.sizes, 1), {ceil_div(length, kPiece)});
  const int64_t count = element_count(pieces);
  const auto row_of = [&](const TensorView& view, Dims at) {
    at[last] *= kPiece / values_in(view.dtype);
    return Matrix{{address_of(view, at), 0, view.strides[last] * size_of(view.dtype)}, view.dtype};
  };
  const double nanoseconds = 0.5 * static_cast<double>(count * std::min(length, kPiece));
  run_ranges(context, workers_for(context, nanoseconds), count, 1, 4, [&](Range some, int) {
    Dims at = unravel(some.begin, pieces);
    for (int64_t index = some.begin; index < some.end; ++index) {
      convert_row(row_of(problem.source, at), row_of(to, at),
                  piece({0, length}, kPiece, at[last]).size());
      for (int axis = last; axis >= 0 && ++at[axis] == pieces[axis]; --axis) at[axis] = 0;
    }
  });
}

TW_TARGET_END
