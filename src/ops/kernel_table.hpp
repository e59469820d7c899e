#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/text.hpp"
#include "core/workspace.hpp"
#include "ops/refusal.hpp"

namespace tilewright {

template <class Problem>
struct Kernel {
  std::string name;
  void (*run)(const Problem&, Context&);
  // Why the kernel cannot solve a problem, or null if it can. No function means it solves all.
  const char* (*refusal)(const Problem&) = nullptr;
  // Whether it should be chosen over the entries after it. No function means yes.
  bool (*suits)(const Problem&) = nullptr;
};

// The kernels of one op on one back end, in order of preference.
template <class Problem>
class KernelTable {
 public:
  explicit KernelTable(std::string_view op) : op_(op) {}

  // The kernel comes named "variant.target"; the op's name is put in front.
  void add(Kernel<Problem> kernel) {
    kernel.name = concat(op_, ".", kernel.name);
    kernels_.push_back(std::move(kernel));
  }

  void list(std::vector<std::string>& names) const {
    for (const auto& kernel : kernels_) names.push_back(kernel.name);
  }

  // Sets `chosen`, or says why no kernel will do.
  std::optional<Refusal> choose(const Problem& problem, std::string_view forced,
                                const Kernel<Problem>*& chosen) const {
    const bool is_forced = forced.substr(0, forced.find('.')) == op_;
    const char* reason = "this device has no such kernel";
    for (const auto& kernel : kernels_) {
      if (is_forced && kernel.name != forced) continue;
      if (const char* refusal = kernel.refusal ? kernel.refusal(problem) : nullptr) {
        reason = refusal;
      } else if (is_forced || !kernel.suits || kernel.suits(problem)) {
        chosen = &kernel;
        return std::nullopt;
      }
    }
    return Refusal{Refusal::Kind::unsupported, concat(is_forced ? forced : op_, ": ", reason)};
  }

 private:
  std::string_view op_;
  std::vector<Kernel<Problem>> kernels_;
};

}  // namespace tilewright
