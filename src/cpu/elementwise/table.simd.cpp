// The elementwise entries of the kernel table.

#include <deque>

#include "cpu/elementwise/kernels.hpp"
#include "cpu/staged_output.hpp"
#include "ops/backend.hpp"

TW_TARGET_BEGIN
namespace {

void run_reading_first(const ElementwiseProblem& problem, Context& context) {
  if (!problem.overlaps_otherwise) return run_strips(problem, context);
  std::deque<StagedOutput> staged;
  std::vector<const TensorView*> tensors(problem.tensors.begin(), problem.tensors.end());
  for (std::size_t i = 0; i < problem.results.size(); ++i) {
    tensors[i] = &staged.emplace_back(*tensors[i], context).view();
  }
  ElementwiseProblem apart = problem;
  apart.tensors = tensors;
  run_strips(apart, context);
  for (const StagedOutput& output : staged) output.commit();
}

}  // namespace

void add_elementwise_kernels(Backend& backend) {
  backend.elementwise.add({"chain." TW_TARGET_NAME, run_chain, refuse_chain});
  backend.elementwise.add({"halves." TW_TARGET_NAME, run_halves, refuse_halves});
  backend.elementwise.add({"strips." TW_TARGET_NAME, run_reading_first});
}

TW_TARGET_END
