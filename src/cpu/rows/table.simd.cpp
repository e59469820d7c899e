// The row kernels' entries of the kernel tables.

#include "cpu/rows/kernels.hpp"
#include "cpu/rows/passes.hpp"
#include "ops/backend.hpp"

TW_TARGET_BEGIN
namespace {

template <bool IsAcross>
void run_normalize(const NormalizeProblem& problem, Context& context) {
  normalize_rows(problem, IsAcross, context);
}

template <class Problem>
const char* refuse_float64(const Problem& problem) {
  return problem.x.dtype == DType::f64 ? "x must be float32, float16 or bfloat16" : nullptr;
}

const char* refuse_short_rows(const NormalizeProblem& problem) {
  return row_length(problem.x) < kShortestAlong ? "the rows are too short"
                                                : refuse_float64(problem);
}

// Not if enough rows lie side by side to fill half a vector.
bool suits_along(const NormalizeProblem& problem) {
  const TensorView& x = problem.x;
  const int last = x.rank() - 1;
  int64_t neighbours = 1;
  for (int axis = 0; axis < last; ++axis) {
    const bool is_inner = std::abs(x.strides[axis]) < std::abs(x.strides[last]);
    if (is_inner && x.strides[axis] != 0) neighbours *= x.sizes[axis];
  }
  return neighbours <= kLanes / 2;
}

}  // namespace

void add_row_kernels(Backend& backend) {
  for (auto* table :
       {&backend.rms_norm, &backend.layer_norm, &backend.softmax, &backend.log_softmax}) {
    table->add({"along." TW_TARGET_NAME, run_normalize<false>, refuse_short_rows, suits_along});
    table->add({"across." TW_TARGET_NAME, run_normalize<true>, refuse_float64<NormalizeProblem>});
  }
  backend.rope.add({"rows." TW_TARGET_NAME, turn_rows, refuse_float64<RopeProblem>});
}

TW_TARGET_END
