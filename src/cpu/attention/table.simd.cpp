// The attention entries of the kernel table.

#include "cpu/attention/kernels.hpp"
#include "ops/backend.hpp"

TW_TARGET_BEGIN
namespace {

// Up to here, reading K and V in place beats converting them for lanes that are partly empty.
constexpr int64_t kMostDecodeQueries = kLanes >= 16 ? 12 : 7;

template <const BlockKernel& Only>
void run_with(const AttentionProblem& problem, Context& context) {
  run_attention(problem, context,
                [](const AttentionProblem&, int64_t) -> const BlockKernel& { return Only; });
}

const char* refuse_float64(const AttentionProblem& problem) {
  return problem.q.dtype == DType::f64 ? "q must be float32, float16 or bfloat16, got float64"
                                       : nullptr;
}

const char* refuse_all_but_bf16(const AttentionProblem& problem) {
  return problem.q.dtype == DType::bf16 ? nullptr : "q must be bfloat16";
}

bool has_few_queries(const AttentionProblem& problem) {
  return problem.rows * problem.group() <= kMostDecodeQueries;
}

const char* refuse_float64_parts(const MergeProblem& problem) {
  return problem.out.dtype == DType::f64 ? "outs must be float32, float16 or bfloat16, got float64"
                                         : nullptr;
}

}  // namespace

void add_attention_kernels(Backend& backend) {
  auto& table = backend.attention;
  table.add({"decode." TW_TARGET_NAME, run_with<kDecodeKernel>, refuse_float64, has_few_queries});
  if (has_bf16_products()) {
    table.add({"prefill_bf16." TW_TARGET_NAME, run_with<kPrefillBf16Kernel>, refuse_all_but_bf16});
  }
  table.add({"prefill." TW_TARGET_NAME, run_with<kPrefillKernel>, refuse_float64});
  backend.merge_attention.add({"rows." TW_TARGET_NAME, merge_attention, refuse_float64_parts});
}

TW_TARGET_END
