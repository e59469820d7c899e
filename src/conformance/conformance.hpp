// The conformance suite: every kernel of a device against the reference.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tilewright/tensor.hpp"

namespace tilewright::conformance {

struct Settings {
  Device device{};
  bool quick = false;
  std::uint64_t seed = 0;
  std::function<void()> on_case{};  // Called after each case. It may throw to stop the run.
};

struct Report {
  std::map<std::string, int> cases_by_kernel;
  std::vector<std::string> failures;  // A kernel that no case reached is one.
  // The cases that need what the device lacks, by the op or kernel and the reason.
  std::map<std::string, int> skipped;
};

std::vector<std::string> families();

Report run(const std::string& family, const Settings& settings);

}  // namespace tilewright::conformance
