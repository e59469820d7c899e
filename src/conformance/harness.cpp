#include "conformance/harness.hpp"

#include "tilewright/memory.hpp"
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
std::string find_fault(const Expectation& expectation, std::string_view kernel,
                       const std::vector<std::byte>& before) {
  const Tolerance tolerance =
      expectation.tolerance_of ? expectation.tolerance_of(kernel) : expectation.tolerance;
  const TensorView& written = expectation.part.value_or(expectation.output.view());
  std::string fault;
  reference::for_each_element(written.sizes, [&](const Dims& at) {
    const auto actual = reference::get<Number>(written, at);
    const auto expected = reference::get<Number>(expectation.expected, at);
    if (fault.empty() && !is_close(actual, expected, tolerance)) {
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
std::string run_kernel(Device device, const std::string& kernel,
                       const std::vector<Expectation>& expectations,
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
    GuardedTensor::upload_all(context);
    call(context);
    synchronize(device, context);
    for (const auto& expectation : expectations) expectation.output.download(context);
    Snapshots after = snapshot();
    for (std::size_t i = 0; i < before.size(); ++i) {
      if (verify && fault.empty()) fault = find_fault(expectations[i], kernel, before[i]);
      expectations[i].output.restore(before[i]);
    }
    return after;
  };
  ManyThreads many;
  const bool is_repeatable = run_on(default_executor(), true) == run_on(many, false);
  return fault.empty() && !is_repeatable ? "the result depends on the number of threads" : fault;
}

}  // namespace

std::string describe(std::span<const TensorView> views) {
  std::string text;
  for (const TensorView& view : views)
    text += concat(" ", view.dtype, view.sizes, "/", view.strides);
  return text;
}

TensorView bytes_of(TensorView view) {
  const int64_t size = size_of(view.dtype);
  for (int64_t& stride : view.strides) stride *= size;
  return {view.storage, view.offset * size,         DType::u8,
          view.device,  append(view.sizes, {size}), append(view.strides, {1})};
}

double rounding_error(DType dtype) {
  constexpr std::array kErrors{0x1p-53, 0x1p-24, 0x1p-11, 0x1p-8};
  return is_floating(dtype) ? kErrors[static_cast<int>(dtype)] : 0;
}

Harness::Harness(const Settings& settings)
    : settings_(settings), random_(settings.seed), kernels_(kernels(settings.device)) {
  if (device() != Device{}) arithmetic_ = runtime_for("check", device()).arithmetic(device().index);
}

GuardedTensor Harness::tensor(DType dtype, const Dims& sizes, std::optional<Layout> layout) {
  return {dtype, sizes, layout ? *layout : random_layout(random_), random_, device()};
}

GuardedTensor Harness::uniform(DType dtype, const Dims& sizes, double low, double high,
                               std::optional<Layout> layout) {
  return tensor(dtype, sizes, layout).fill([&](const Dims&) { return random_.uniform(low, high); });
}

GuardedTensor Harness::varied(DType dtype, const Dims& sizes) {
  const int bits = 8 * static_cast<int>(size_of(dtype));
  return tensor(dtype, sizes).fill([&](const Dims&) -> Number {
    if (dtype == DType::boolean) return random_.chance(0.5);
    const double kind = random_.uniform(0, 1);
    if (kind < 0.5) return random_.uniform(-1, 1) * random_.pick({1, 6, 100});
    if (kind < 0.9) {
      // Integers near a power of two, or plain random bits.
      const std::uint64_t pattern =
          kind < 0.6 ? (std::uint64_t{257} << random_.between(0, bits - 1)) + random_.between(-1, 1)
                     : random_.bits();
      return read_number<Number>(&pattern, dtype);
    }
    return random_.pick<double>({0, -0.0, 1, -1, 2, -3, 0.5, 1e308, 5e-324, 1e-45, 0x1p31, -0x1p31,
                                 kInfinity, -kInfinity, NAN});
  });
}

Dims Harness::shape(int64_t most) {
  Dims sizes;
  for (int64_t axes = random_.pick({0, 1, 2, 2, 3, 3, 4, 5, 8}); axes > 0; --axes) {
    const int64_t limit = axes > 3 ? 3 : random_.pick({4, 20, 150, 3000});
    sizes.push_back(random_.between(1, std::min(limit, most / element_count(sizes))));
  }
  return sizes;
}

Dims Harness::broadcastable(const Dims& sizes) {
  const int64_t dropped = random_.chance(0.3) ? random_.between(0, sizes.size()) : 0;
  Dims result(sizes.begin() + dropped, sizes.end());
  for (int64_t& size : result) {
    if (random_.chance(0.3)) size = 1;
  }
  return result;
}

void Harness::check(std::string_view op, const std::string& description,
                    const std::vector<Expectation>& expectations,
                    const std::function<void(Context&)>& call) {
  bool is_served = false;
  bool is_excused = false;  // By the last kernel, which is the most general.
  for (const std::string& kernel : kernels_) {
    if (!kernel.starts_with(concat(op, "."))) continue;
    int& cases = report_.cases_by_kernel[kernel];
    std::string fault;
    try {
      fault = run_kernel(device(), kernel, expectations, call);
    } catch (const NotImplementedError& error) {
      const std::string_view reason = error.what();
      is_excused = reason.find(kDeviceLacks) != std::string_view::npos;
      if (is_excused) ++report_.skipped[std::string(reason)];
      continue;
    } catch (const Error& error) {
      fault = error.what();
    }
    ++cases;
    is_served = true;
    if (!fault.empty()) report_.failures.push_back(concat(kernel, ": ", description, ": ", fault));
  }
  if (!is_served && !is_excused)
    report_.failures.push_back(concat(op, ": ", description, ": no kernel took it"));
  if (settings_.on_case) settings_.on_case();
}

bool Harness::skips_rounding(std::string_view op) {
  if (arithmetic_.rounds_to_nearest) return false;
  ++report_.skipped[concat(op, ": ", kDeviceLacks, "a mode that rounds to nearest")];
  return true;
}

Report Harness::finish() {
  for (const auto& [kernel, cases] : report_.cases_by_kernel) {
    const auto names_it = [prefix = kernel + ":"](const auto& skip) {
      return skip.first.starts_with(prefix);
    };
    if (cases == 0 && std::ranges::none_of(report_.skipped, names_it))
      report_.failures.push_back(kernel + ": no case reached it");
  }
  return report_;
}

}  // namespace tilewright::conformance
