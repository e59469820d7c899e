// ggml's CPU back end, with Tilewright's kernels in it.
//
// A graph is copied, with a custom op in the place of each node that is claimed, and ggml runs the
// copy in one go. So there is no split, and no hand-over between threads.
#pragma once

#include <deque>
#include <exception>
#include <vector>

#include "ggml/claims.hpp"
#include "ggml/report.hpp"
#include "ggml/team.hpp"

namespace tilewright::ggml {

// ggml's functions for its CPU back end take one of these too, since it shares the stock one's
// state.
class Backend : public ggml_backend {
 public:
  // Takes over a stock back end.
  Backend(ggml_backend* stock, ggml_backend_device* owner);
  ~Backend() { stock_->iface.free(stock_); }

  // Null if the back end was made before the plug-in was loaded.
  static Backend* of(ggml_backend* backend);

  // ggml's tests ask a CPU back end for its plainest code, to compare others with.
  void use_reference(bool wanted);

 private:
  // A custom op, and what it runs.
  struct Call {
    ggml_tensor stand_in;
    Work work;
    Backend* backend;
    int number;
  };

  static ggml_status compute(ggml_backend* backend, ggml_cgraph* graph) noexcept;
  static void run_call(ggml_tensor*, int thread, int threads, void* call) noexcept;

  ggml_status run(const ggml_cgraph& graph);
  void translate(const ggml_cgraph& graph);
  int translate_plain_attention(const ggml_cgraph& graph, int first);
  void add_call(const ggml_tensor& node, Work work);
  void note(const ggml_tensor& node, const std::string& why_not);

  ggml_backend* stock_;
  bool is_reference_ = false;
  Team team_;
  Context context_{team_};
  LogLine log_;
  std::exception_ptr failure_;

  // The latest graph. llama.cpp runs the same one for token after token.
  std::uint64_t graph_id_ = 0;
  std::vector<ggml_tensor*> nodes_;
  std::deque<Call> calls_;
  std::vector<Counter*> counters_;
};

}  // namespace tilewright::ggml
