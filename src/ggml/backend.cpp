#include "ggml/backend.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "core/text.hpp"
#include "ggml/host.hpp"
#include "ggml/tensors.hpp"
#include "ggml/weights.hpp"

namespace tilewright::ggml {
namespace {

bool does_work(const ggml_tensor& node) {
  return !is_view(node) && (node.flags & GGML_TENSOR_FLAG_COMPUTE) != 0 &&
         std::ranges::count(node.ne, 0) == 0;
}

}  // namespace

Backend::Backend(ggml_backend* stock, ggml_backend_device* owner)
    : ggml_backend(*stock), stock_(stock) {
  device = owner;
  iface.graph_compute = compute;
  iface.free = [](ggml_backend* backend) { delete of(backend); };
  // A plan is just its graph. ggml's own plans would read packed weights as rows.
  iface.graph_plan_create = [](ggml_backend*, const ggml_cgraph* graph) -> void* {
    return new (std::nothrow) ggml_cgraph(*graph);
  };
  iface.graph_plan_free = [](ggml_backend*, void* plan) { delete static_cast<ggml_cgraph*>(plan); };
  iface.graph_plan_compute = [](ggml_backend* backend, void* plan) {
    return compute(backend, static_cast<ggml_cgraph*>(plan));
  };
}

Backend* Backend::of(ggml_backend* backend) {
  return backend->iface.graph_compute == compute ? static_cast<Backend*>(backend) : nullptr;
}

void Backend::use_reference(bool wanted) {
  is_reference_ = wanted;
  graph_id_ = 0;
}

ggml_status Backend::compute(ggml_backend* backend, ggml_cgraph* graph) noexcept {
  try {
    return of(backend)->run(*graph);
  } catch (const std::bad_alloc&) {
    host.log(GGML_LOG_LEVEL_ERROR, "out of memory");
    return GGML_STATUS_ALLOC_FAILED;
  } catch (const std::exception& error) {
    host.log(GGML_LOG_LEVEL_ERROR, error.what());
    return GGML_STATUS_FAILED;
  }
}

ggml_status Backend::run(const ggml_cgraph& graph) {
  if (graph.uid == 0 || graph.uid != graph_id_) translate(graph);
  ggml_cgraph copy = graph;
  copy.nodes = nodes_.data();
  copy.n_nodes = static_cast<int>(nodes_.size());
  team_.reset();
  const ggml_status status = stock_->iface.graph_compute(stock_, &copy);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  if (status != GGML_STATUS_SUCCESS) return status;
  for (Counter* counter : counters_) counter->fetch_add(1, std::memory_order_relaxed);
  return status;
}

void Backend::run_call(ggml_tensor*, int thread, int threads, void* data) noexcept {
  const Call& call = *static_cast<Call*>(data);
  Backend& backend = *call.backend;
  if (thread != 0) return backend.team_.help_with(call.number);
  backend.team_.begin_call(threads);
  try {
    call.work(backend.context_);
  } catch (...) {
    if (!backend.failure_) backend.failure_ = std::current_exception();
  }
  backend.team_.end_call();
}

void Backend::translate(const ggml_cgraph& graph) {
  graph_id_ = 0;
  nodes_.clear();
  calls_.clear();
  counters_.clear();
  for (int index = 0; index < graph.n_nodes; ++index) {
    ggml_tensor& node = *graph.nodes[index];
    if (!does_work(node) || (is_reference_ && !reads_packed(node))) {
      nodes_.push_back(&node);
    } else if (const int last = translate_plain_attention(graph, index); last > index) {
      index = last;
    } else if (Claim claim = claim_node(node, context_); claim.work) {
      add_call(node, std::move(claim.work));
      note(node, "");
    } else if (reads_packed(node)) {
      throw Error(concat("ggml cannot read the packed weights of ", node.name, " (", claim.why_not,
                         "); load the model with --no-repack"));
    } else {
      nodes_.push_back(&node);
      note(node, claim.why_not);
    }
  }
  log_.write_if_changed();
  graph_id_ = graph.uid;
}

// Returns the last node that it took, or `first` if it took none.
int Backend::translate_plain_attention(const ggml_cgraph& graph, int first) {
  constexpr std::array kOps{GGML_OP_MUL_MAT, GGML_OP_SOFT_MAX, GGML_OP_MUL_MAT};
  std::array<int, 3> indices{};
  for (int i = 0, index = first; i < 3; ++i, ++index) {
    while (index < graph.n_nodes && is_view(*graph.nodes[index])) ++index;
    if (index == graph.n_nodes || graph.nodes[index]->op != kOps[i]) return first;
    indices[i] = index;
  }
  const ggml_tensor& scores = *graph.nodes[indices[0]];
  const ggml_tensor& softmax = *graph.nodes[indices[1]];
  const ggml_tensor& result = *graph.nodes[indices[2]];
  // ggml's check makes sure that no other node reads the scores or the weights.
  if (softmax.src[0] != &scores || result.src[1] != &softmax || result.src[0] == &softmax ||
      result.src[0] == &scores || !does_work(result) ||
      !host.can_fuse_subgraph_ext(&graph, indices.data(), 3, kOps.data(), &indices[2], 1)) {
    return first;
  }
  Claim claim = claim_plain_attention(scores, softmax, result, context_);
  if (!claim.work) return first;
  add_call(result, std::move(claim.work));
  for (const int index : indices) note(*graph.nodes[index], "");
  return indices[2];
}

void Backend::add_call(const ggml_tensor& node, Work work) {
  calls_.push_back({node, std::move(work), this, static_cast<int>(calls_.size())});
  ggml_tensor& stand_in = calls_.back().stand_in;
  const ggml_custom_op_params parameters{run_call, GGML_N_TASKS_MAX, &calls_.back()};
  stand_in.op = GGML_OP_CUSTOM;
  std::memcpy(stand_in.op_params, &parameters, sizeof(parameters));
  std::ranges::fill(stand_in.src, nullptr);
  nodes_.push_back(&stand_in);
}

void Backend::note(const ggml_tensor& node, const std::string& why_not) {
  counters_.push_back(&counter_for(node, why_not));
  log_.note(node, why_not);
}

}  // namespace tilewright::ggml
