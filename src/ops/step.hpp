// The parts of a plan.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ops/backend.hpp"
#include "ops/shape.hpp"

namespace tilewright {

// A tensor that a call writes.
struct Result {
  std::string_view name;
  int number;     // Its place among the plan's results.
  bool is_fresh;  // The plan chose its layout, which is dense.
  TensorView view;
  Shape shape;
};

// One view in a problem, and what the kernel does with it.
struct Use {
  enum class Access : std::uint8_t { read, read_in_place, write, write_apart };

  bool is_written() const { return access >= Access::write; }

  std::string_view name;
  TensorView* view;
  Access access;
  int number;     // Of the result, or of the input if it has one.
  Range bytes{};  // All that it reaches, from its storage.
  bool may_be_misaligned = false;
  bool is_staged = false;  // In the current run.
};

// One run of a kernel. Its planner lists every view of the problem here, and in return the kernel
// sees only aligned memory, and no result that overlaps an input.
class Step {
 public:
  static constexpr int kUnnumbered = -1;

  Step() { uses_.reserve(8); }
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  virtual ~Step() = default;

  void reads(std::string_view name, TensorView& view, int input = kUnnumbered) {
    uses_.push_back({name, &view, Use::Access::read, input});
  }
  void reads(std::string_view name, std::optional<TensorView>& view) {
    if (view) reads(name, *view);
  }
  // The kernel takes this view at any address, as weights that are mapped from a file may have.
  void allows_misaligned(const TensorView& view) {
    for (Use& use : uses_) use.may_be_misaligned |= use.view == &view;
  }
  // A result may be this very tensor: the kernel reads each place before it writes there.
  void reads_in_place(std::string_view name, TensorView& view, int input = kUnnumbered) {
    uses_.push_back({name, &view, Use::Access::read_in_place, input});
  }
  // The kernel fills the view. If that overlaps an input, it fills a temporary, which is copied.
  void writes(const Result& result, TensorView& view) {
    uses_.push_back({result.name, &view, Use::Access::write, result.number});
  }
  // For a view that may be written in part. If it overlaps an input, the call is refused.
  void writes_apart(const Result& result, TensorView& view) {
    uses_.push_back({result.name, &view, Use::Access::write_apart, result.number});
  }

 private:
  friend class Plan;
  friend class Planner;

  virtual std::optional<Refusal> choose_kernel(const Backend& backend, const Context& context) = 0;
  // Whether its addresses leave it nothing to do.
  virtual bool is_idle() const = 0;
  // Returns the kernel's name.
  virtual std::string_view launch(Context& context, bool chooses_again) = 0;

  std::vector<Use> uses_;
  bool is_in_place_ = false;  // In the current run.

  template <class Problem, class Held>
  friend class StepOf;
};

// `Held` may derive from the problem, to own what that points to.
template <class Problem, class Held = Problem>
class StepOf final : public Step {
 public:
  template <class Given>
  StepOf(KernelTable<Problem> Backend::* table, Given&& given)
      : problem(std::forward<Given>(given)), member_(table) {}

  Held problem;

 private:
  std::optional<Refusal> choose_kernel(const Backend& backend, const Context& context) override {
    table_ = &(backend.*member_);
    return table_->choose(problem, context.forced_kernel(), kernel_);
  }

  bool is_idle() const override {
    if constexpr (requires { problem.is_idle(); }) return problem.is_idle();
    return false;
  }

  std::string_view launch(Context& context, bool chooses_again) override {
    if constexpr (requires { problem.in_place; }) problem.in_place = is_in_place_;
    const Kernel<Problem>* kernel = kernel_;
    if (chooses_again) {
      if (const auto refusal = table_->choose(problem, context.forced_kernel(), kernel)) {
        refusal->raise();
      }
    }
    kernel->run(problem, context);
    return kernel->name;
  }

  KernelTable<Problem> Backend::* member_;
  const KernelTable<Problem>* table_ = nullptr;
  const Kernel<Problem>* kernel_ = nullptr;
};

}  // namespace tilewright
