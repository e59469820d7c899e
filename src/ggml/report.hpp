// What ran here, and what stayed with ggml.
#pragma once

#include <atomic>
#include <cstdint>
#include <set>
#include <string>

#include "ggml/abi.hpp"

namespace tilewright::ggml {

using Counter = std::atomic<std::int64_t>;

// The process's count of an op's nodes that stayed for this reason, or with none, that ran here.
Counter& counter_for(const ggml_tensor& node, const std::string& why_not);

// A line for each count above zero: the op, the reason and the count, with tabs between.
std::string list_counts(bool reset);

// One back end's line in ggml's log. It is written again when the back end meets something new.
class LogLine {
 public:
  void note(const ggml_tensor& node, const std::string& why_not);
  void write_if_changed();

 private:
  std::set<std::string> ran_, left_;
  bool changed_ = false;
};

}  // namespace tilewright::ggml
