#include "core/convert.hpp"
#include "gpu/layout.hpp"
#include "gpu/plans.hpp"

namespace tilewright::gpu {
namespace {

// The program, then a store for each output. Arguments are still the numbers of steps.
std::vector<Step> list_steps(const ElementwiseProblem& problem) {
  using Kind = Instruction::Kind;
  const auto type_of = [&](int value) { return compute_type(problem.program[value].dtype); };
  std::vector<Step> steps;
  for (const Instruction& instruction : problem.program) {
    Step step{static_cast<Step::Kind>(instruction.kind),
              instruction.op,
              instruction.dtype,
              compute_type(instruction.dtype),
              Step::kNoSlot,
              {-1, -1, -1},
              0,
              0};
    std::copy_n(instruction.arguments, instruction.arity, step.arguments);
    if (instruction.arity > 0) step.from = type_of(instruction.arguments[instruction.arity - 1]);
    if (instruction.kind == Kind::load) step.tensor = instruction.arguments[0];
    if (instruction.kind == Kind::constant)
      write_scalar(&step.constant, step.from, instruction.constant);
    steps.push_back(step);
  }
  for (int output = 0; output < std::ssize(problem.results); ++output) {
    const std::int16_t value = problem.results[output];
    steps.push_back({Step::Kind::store,
                     {},
                     problem.tensors[output]->dtype,
                     type_of(value),
                     Step::kNoSlot,
                     {value, -1, -1},
                     output,
                     0});
  }
  return steps;
}

// Gives a slot to each value that outlives the next step, and returns how many are needed.
int assign_slots(std::vector<Step>& steps) {
  std::vector<int> last_use(steps.size());
  for (int at = 0; at < std::ssize(steps); ++at) {
    for (const int argument : steps[at].arguments) {
      if (argument >= 0) last_use[argument] = at;
    }
  }
  std::vector<int> busy_until;
  for (int at = 0; at < std::ssize(steps); ++at) {
    for (std::int16_t& argument : steps[at].arguments) {
      argument = argument < 0 || argument == at - 1 ? Step::kNoSlot : steps[argument].slot;
    }
    if (last_use[at] <= at + 1) continue;
    const auto slot = std::ranges::find_if(busy_until, [at](int end) { return end <= at; });
    steps[at].slot = static_cast<std::int16_t>(slot - busy_until.begin());
    (slot == busy_until.end() ? busy_until.emplace_back() : *slot) = last_use[at];
  }
  return static_cast<int>(busy_until.size());
}

}  // namespace

bool needs_float64(const ElementwiseProblem& problem) {
  return std::ranges::any_of(problem.program, [&](const Instruction& step) {
    if (step.kind != Instruction::Kind::apply || step.op == Op::where) return false;
    const DType type = problem.program[step.arguments[step.arity - 1]].dtype;
    return type == DType::f64 || (step.op == Op::pow && is_floating(type));
  });
}

void run_elementwise(const ElementwiseProblem& problem, Queue& queue) {
  std::vector<Step> steps = list_steps(problem);
  ElementwiseJob job{};
  job.fault = queue.fault();
  job.slots = assign_slots(steps);
  job.step_count = static_cast<int32_t>(steps.size());
  if (steps.size() > ElementwiseJob::kOwnSteps) {
    job.long_program =
        address(queue.constants(steps.data(), std::ssize(steps) * int64_t{sizeof(Step)}));
  } else {
    std::ranges::copy(steps, job.steps);
  }

  // Enough lanes for the narrowest tensor to be read 16 bytes at a time, where registers allow.
  const bool has_wide_values =
      std::ranges::any_of(steps, [](const Step& step) { return size_of(step.dtype) == 8; });
  const bool has_bytes = std::ranges::any_of(
      problem.tensors, [](const TensorView* view) { return size_of(view->dtype) == 1; });
  job.word_size = has_wide_values ? 8 : 4;
  job.lanes = std::min(has_wide_values ? 4 : has_bytes ? 16 : 8, queue.most_lanes());
  job.needs_float64 = needs_float64(problem) ? 1 : 0;

  const Loops loops(problem.shape, problem.tensors);
  job.walk = loops.walk(job.lanes);
  job.columns = loops.nest.sizes[0];
  for (int i = 0; i < loops.nest.operands; ++i) job.tensors[i] = loops.operand(i, job.lanes);
  queue.launch(job);
}

}  // namespace tilewright::gpu
