// What the `check` and `bench` commands need.

#include <nanobind/stl/map.h>

#include "call.hpp"
#include "conformance/conformance.hpp"
#include "core/view.hpp"
#include "cpu/target.hpp"
#include "cpu/threads/parallel.hpp"
#include "ops/runtime.hpp"

namespace tilewright::python {
namespace {

nb::tuple check(const std::string& family, const std::string& device, bool quick,
                std::uint64_t seed, const nb::callable& on_case) {
  const conformance::Report report =
      conformance::run(family, {parse_device(device), quick, seed, [&] { on_case(); }});
  return nb::make_tuple(report.cases_by_kernel, report.failures);
}

cpu::Probes probes() { return cpu::active_targets().front().probes(); }

// Returns the floating-point operations done.
double probe_multiply_add(int64_t rounds, bool bf16) {
  constexpr int kPieces = 8;
  std::atomic<double> operations = 0;
  Call("probe").run([&](Context& on) {
    const int threads = on.executor().concurrency();
    const auto probe = bf16 ? probes().multiply_add_bf16 : probes().multiply_add;
    cpu::run_tasks(on, threads, int64_t{threads} * kPieces,
                   [&](int64_t, int) { operations += probe(rounds / kPieces); });
  });
  return operations;
}

// Reads a dense array, and streams it to a second one of the same size unless that is None.
void probe_memory(nb::handle source, nb::handle destination) {
  Call call("probe");
  const TensorView from = call.input("source", source);
  const auto to = call.optional_input("destination", destination);
  if (from.rank() != 1 || from.strides[0] != 1 ||
      (to && (to->sizes != from.sizes || to->strides != from.strides || to->dtype != from.dtype ||
              reinterpret_cast<std::intptr_t>(to->storage) % kCacheLine != 0))) {
    call.fail<ValueError>("expected equal dense vectors that start on cache lines");
  }
  call.run([&](Context& on) {
    const int64_t bytes = from.sizes[0] * size_of(from.dtype);
    cpu::run_ranges(on, on.executor().concurrency(), bytes, kCacheLine, 4, [&](Range some, int) {
      if (!to) return probes().read(data_of(from) + some.begin, some.size());
      probes().stream(data_of(from) + some.begin, data_of(*to) + some.begin, some.size());
    });
  });
}

}  // namespace

void bind_tools(nb::module_& module) {
  module.def("check_families", conformance::families);
  module.def("check", check);
  module.def("busy_seconds", [](std::string_view name) {
    const Device device = parse_device(name);
    return device == Device{} ? 0 : runtime_for("bench", device).busy_seconds(device.index);
  });
  module.def("probe_multiply_add", probe_multiply_add);
  module.def("probe_memory", probe_memory, nb::arg(), nb::arg().none());
}

}  // namespace tilewright::python
