#include "ops/arguments.hpp"
#include "ops/attention/problem.hpp"
#include "tilewright/attention.hpp"

namespace tilewright {

void merge_attention(std::span<const TensorView> outs, std::span<const TensorView> lses,
                     const TensorView& out, const TensorView& lse, Context& context) {
  Arguments check("merge_attention");
  if (outs.empty() || outs.size() != lses.size()) {
    check.fail("outs and lses must be equally long and not empty, got ", outs.size(), " and ",
               lses.size());
  }
  const TensorView& first = outs.front();
  check.input("outs", first);
  check.floating("outs", first);
  if (first.rank() == 0 || first.sizes[first.rank() - 1] > kMaxHeadSize) {
    check.fail("outs must be [..., dv] with dv at most ", kMaxHeadSize, ", got ", first.sizes);
  }
  const Dims rows = drop_last(first.sizes, 1);
  check.output("out", out, first.dtype, first.sizes);
  check.output("lse", lse, DType::f32, rows);
  if (may_overlap(out, lse)) check.fail("lse must not overlap out");

  MergeProblem problem{outs, lses, out, lse};
  const auto check_part = [&](std::string_view name, const TensorView& part,
                              const TensorView& result) {
    check.input(name, part);
    check.dtype(name, part, result.dtype);
    check.sizes(name, part, result.sizes);
    for (const TensorView* written : {&out, &lse}) {
      problem.result_overlaps_input |=
          may_overlap(*written, part) && !same_elements(*written, part);
    }
  };
  for (const TensorView& part : outs) check_part("outs", part, out);
  for (const TensorView& part : lses) check_part("lses", part, lse);

  const Backend& backend = check.backend();
  if (element_count(rows) > 0) backend.merge_attention.run(problem, context);
}

}  // namespace tilewright
