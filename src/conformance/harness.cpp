#include "conformance/harness.hpp"

#include "tilewright/system.hpp"

namespace tilewright::conformance {
namespace {

// Makes kernels cut their work as for many threads, and runs the pieces backwards.
class ManyThreads final : public Executor {
 public:
  int concurrency() const override { return 7; }
  void parallel_for(int count, Task task, void* data) override {
    while (count > 0) task(data, --count);
  }
};

bool is_close(Number actual, Number expected, Tolerance tolerance) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  return std::abs(actual - expected) <=
         tolerance.absolute + tolerance.relative * std::abs(expected);
}

// Empty if all is well.
std::string find_fault(const Expectation& expectation, const std::vector<std::byte>& before) {
  const TensorView& written = expectation.part.value_or(expectation.output.view());
  std::string fault;
  reference::for_each_element(written.sizes, [&](const Dims& at) {
    const auto actual = reference::get<Number>(written, at);
    const auto expected = reference::get<Number>(expectation.expected, at);
    if (fault.empty() && !is_close(actual, expected, expectation.tolerance)) {
      fault = concat("expected ", static_cast<double>(expected), " at ", at, " of ", written.sizes,
                     ", got ", static_cast<double>(actual));
    }
  });
  if (fault.empty() && !expectation.output.is_intact_outside(written, before)) {
    fault = "wrote outside the output";
  }
  return fault;
}

// Leaves the outputs as it found them.
std::string run_kernel(const std::string& kernel, const std::vector<Expectation>& expectations,
                       const std::function<void(Context&)>& call) {
  using Snapshots = std::vector<std::vector<std::byte>>;
  const auto snapshot = [&] {
    Snapshots all;
    for (const auto& expectation : expectations) all.push_back(expectation.output.snapshot());
    return all;
  };
  const Snapshots before = snapshot();
  std::string fault;
  const auto run_on = [&](Executor& executor, bool verify) {
    Context context(executor);
    context.force_kernel(kernel);
    call(context);
    Snapshots after = snapshot();
    for (std::size_t i = 0; i < before.size(); ++i) {
      if (verify && fault.empty()) fault = find_fault(expectations[i], before[i]);
      expectations[i].output.restore(before[i]);
    }
    return after;
  };
  ManyThreads many;
  const bool is_repeatable = run_on(default_executor(), true) == run_on(many, false);
  return fault.empty() && !is_repeatable ? "the result depends on the number of threads" : fault;
}

}  // namespace

double rounding_error(DType dtype) {
  constexpr std::array kErrors{0x1p-53, 0x1p-24, 0x1p-11, 0x1p-8};
  return is_floating(dtype) ? kErrors[static_cast<int>(dtype)] : 0;
}

Harness::Harness(const Settings& settings)
    : settings_(settings), random_(settings.seed), kernels_(kernels(settings.device)) {}

GuardedTensor Harness::tensor(DType dtype, const Dims& sizes, std::optional<Layout> layout) {
  return {dtype, sizes, layout ? *layout : random_layout(random_), random_};
}

GuardedTensor Harness::uniform(DType dtype, const Dims& sizes, double low, double high,
                               std::optional<Layout> layout) {
  return tensor(dtype, sizes, layout).fill([&](const Dims&) { return random_.uniform(low, high); });
}

void Harness::check(std::string_view op, const std::string& description,
                    const std::vector<Expectation>& expectations,
                    const std::function<void(Context&)>& call) {
  bool is_served = false;
  for (const std::string& kernel : kernels_) {
    if (!kernel.starts_with(concat(op, "."))) continue;
    int& cases = report_.cases_by_kernel[kernel];
    std::string fault;
    try {
      fault = run_kernel(kernel, expectations, call);
    } catch (const NotImplementedError&) {
      continue;
    } catch (const Error& error) {
      fault = error.what();
    }
    ++cases;
    is_served = true;
    if (!fault.empty()) report_.failures.push_back(concat(kernel, ": ", description, ": ", fault));
  }
  if (!is_served) report_.failures.push_back(concat(op, ": ", description, ": no kernel took it"));
  if (settings_.on_case) settings_.on_case();
}

Report Harness::finish() {
  for (const auto& [kernel, cases] : report_.cases_by_kernel) {
    if (cases == 0) report_.failures.push_back(kernel + ": no case reached it");
  }
  return report_;
}

}  // namespace tilewright::conformance
