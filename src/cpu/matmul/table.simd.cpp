// The matmul entries of the kernel table.

#include "cpu/matmul/kernels.hpp"
#include "ops/backend.hpp"

TW_TARGET_BEGIN
namespace {

// Up to here, reading b in place beats converting it for lanes that are partly empty.
constexpr int64_t kMostFewRows = kLanes >= 16 ? 12 : 7;

void multiply_thin(const MatmulProblem& problem, Context& context) {
  multiply_few_rows(problem.n < problem.m ? problem.transposed() : problem, context);
}

const char* refuse_dtype(const MatmulProblem& problem) {
  const bool is_served = problem.a.dtype == DType::f32 || is_half(problem.a.dtype);
  return is_served ? nullptr : "the dtype must be float32, float16 or bfloat16";
}

const char* refuse_scattered(const MatmulProblem& problem) {
  if (const char* reason = refuse_dtype(problem)) return reason;
  const Dims& strides = (problem.n < problem.m ? problem.a : problem.b).strides;
  const bool is_dense = strides[strides.size() - 1] == 1 || strides[strides.size() - 2] == 1;
  return is_dense ? nullptr : "the larger matrix must have dense rows or columns";
}

bool is_thin(const MatmulProblem& problem) {
  return std::min(problem.m, problem.n) <= kMostFewRows;
}

}  // namespace

void add_matmul_kernels(Backend& backend) {
  backend.matmul.add({"few_rows." TW_TARGET_NAME, multiply_thin, refuse_scattered, is_thin});
  backend.matmul.add({"tiles." TW_TARGET_NAME, multiply_in_tiles, refuse_dtype});
}

TW_TARGET_END
