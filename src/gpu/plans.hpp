// Turns problems into jobs, and lists the kernels that every GPU back end has.
#pragma once

#include "gpu/queue.hpp"
#include "ops/attention/problem.hpp"
#include "ops/elementwise/problem.hpp"
#include "ops/indexing/problem.hpp"

namespace tilewright::gpu {

void run_elementwise(const ElementwiseProblem& problem, Queue& queue);
// For its arithmetic. A float's power is computed in float64.
bool needs_float64(const ElementwiseProblem& problem);

void copy_contiguous(const CopyProblem& problem, Queue& queue);
void copy_transposed(const CopyProblem& problem, Queue& queue);
void copy_blocks(const CopyProblem& problem, Queue& queue);
void copy_strided(const CopyProblem& problem, Queue& queue);
// The kernels have decoders for two block formats, of kBlockValues values each.
inline const char* refuse_formats(std::initializer_list<DType> dtypes) {
  const auto is_served = [](DType dtype) {
    return !is_quantized(dtype) || dtype == DType::q8_0 || dtype == DType::q4_0;
  };
  return std::ranges::all_of(dtypes, is_served) ? nullptr
                                                : "a GPU takes no blocks but q8_0 and q4_0";
}

const char* refuse_contiguous(const CopyProblem& problem);
const char* refuse_transposed(const CopyProblem& problem);
const char* refuse_blocks(const CopyProblem& problem);
const char* refuse_strided(const CopyProblem& problem);

void run_gather(const GatherProblem& problem, Queue& queue);
void scatter_in_order(const ScatterProblem& problem, Queue& queue);
void scatter_by_atomics(const ScatterProblem& problem, Queue& queue);
void run_nll_loss(const NllLossProblem& problem, Queue& queue);
const char* refuse_scatter(const ScatterProblem& problem);
const char* refuse_atomics(const ScatterProblem& problem);

void run_prefill(const AttentionProblem& problem, Queue& queue);
void run_decode(const AttentionProblem& problem, Queue& queue);
void run_merge(const MergeProblem& problem, Queue& queue);
void run_append(const AppendProblem& problem, Queue& queue);
const char* refuse_attention(const AttentionProblem& problem);
const char* refuse_append(const AppendProblem& problem);
const char* refuse_merge(const MergeProblem& problem);

inline Device device_of(const ElementwiseProblem& problem) { return problem.tensors[0]->device; }
inline Device device_of(const CopyProblem& problem) { return problem.destination.device; }
inline Device device_of(const GatherProblem& problem) { return problem.access.table.device; }
inline Device device_of(const ScatterProblem& problem) { return problem.access.table.device; }
inline Device device_of(const NllLossProblem& problem) { return problem.scores.device; }
inline Device device_of(const AttentionProblem& problem) { return problem.q.device; }
inline Device device_of(const MergeProblem& problem) { return problem.out.device; }
inline Device device_of(const AppendProblem& problem) { return problem.caches[0].device; }

// A plan as an entry of a kernel table.
template <class DeviceQueue, auto Plan, class Problem>
void run_on(const Problem& problem, Context& context) {
  DeviceQueue queue(device_of(problem), context);
  Plan(problem, queue);
}

// A back end replaces those that it must make stricter.
struct Refusals {
  const char* (*program)(const ElementwiseProblem&) = nullptr;
  const char* (*scatter)(const ScatterProblem&) = refuse_scatter;
  const char* (*atomics)(const ScatterProblem&) = refuse_atomics;
  const char* (*loss)(const NllLossProblem&) = nullptr;
};

// Call it after adding the prefill kernels, which come before decode.
template <class Q>
void add_shared_kernels(Backend& backend, const std::string& target,
                        const Refusals& refusals = {}) {
  backend.lend_memory = [](Device device, int64_t bytes, Context& context, const MemoryUser& use) {
    use(Q(device, context).scratch(bytes));
  };
  backend.attention.add({"decode." + target, run_on<Q, run_decode>, refuse_attention});
  backend.append_kv.add({"rows." + target, run_on<Q, run_append>, refuse_append});
  backend.merge_attention.add({"rows." + target, run_on<Q, run_merge>, refuse_merge});
  backend.elementwise.add({"program." + target, run_on<Q, run_elementwise>, refusals.program});
  backend.copy.add({"contiguous." + target, run_on<Q, copy_contiguous>, refuse_contiguous});
  backend.copy.add({"transpose." + target, run_on<Q, copy_transposed>, refuse_transposed});
  backend.copy.add({"blocks." + target, run_on<Q, copy_blocks>, refuse_blocks});
  backend.copy.add({"strided." + target, run_on<Q, copy_strided>, refuse_strided});
  backend.gather.add({"items." + target, run_on<Q, run_gather>});
  backend.scatter.add({"atomic." + target, run_on<Q, scatter_by_atomics>, refusals.atomics});
  backend.scatter.add({"ordered." + target, run_on<Q, scatter_in_order>, refusals.scatter});
  backend.nll_loss.add({"samples." + target, run_on<Q, run_nll_loss>, refusals.loss});
}

// With fewer, a tile of the prefill kernel is mostly empty.
inline bool has_many_queries(const AttentionProblem& problem) {
  const int64_t sequences = problem.q_offsets ? std::max<int64_t>(problem.batch[0], 1) : 1;
  return problem.rows * problem.group() > 4 * sequences;
}

}  // namespace tilewright::gpu
