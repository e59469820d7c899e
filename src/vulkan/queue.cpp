// Chooses the shader and its constants for each job.

#include "gpu/plans.hpp"
#include "vulkan/device.hpp"

namespace tilewright::vulkan {
namespace {

using gpu::AttentionKernel;

// As in the shaders.
constexpr int kPrefillQueries = 16;
constexpr int kDecodeQueries = 4;
constexpr int kContiguousBytes = 64;  // Or 16 values, for each invocation.
// Enough for prefill, and for decode at any head size. Vulkan promises half as much.
constexpr int64_t kAmpleSharedBytes = 32 << 10;

// The smallest of some sizes that is enough. Few sizes mean few pipelines to compile.
std::uint32_t size_class(int64_t needed, std::initializer_list<std::uint32_t> sizes) {
  return *std::ranges::lower_bound(sizes, needed);
}

template <bool UsesMatrices>
class Queue final : public gpu::Queue {
 public:
  Queue(Device on, Context& in)
      : gpu::Queue(on, in),
        abilities_(abilities_of(on.index)),
        gpu_(gpu_at(on.index)),
        lock_(gpu_.mutex) {
    if (is_outermost()) gpu_.raise_fault();
  }

  ~Queue() override {
    for (void* memory : scratch_) gpu_.release(memory);
  }

  void* scratch(int64_t bytes) override {
    scratch_.reserve(scratch_.size() + 1);
    return scratch_.emplace_back(gpu_.allocate(bytes));
  }

  void* constants(const void* data, int64_t bytes) override {
    void* memory = scratch(bytes);
    gpu_.record_write(memory, data, bytes);
    return memory;
  }

  gpu::Address fault() override { return gpu_.fault_address(); }
  // Vulkan does not tell how many compute units there are.
  int64_t blocks_to_fill() override { return abilities_.is_software ? 16 : 256; }
  int most_lanes() override { return 4; }

  int tile_of(AttentionKernel kernel, const gpu::AttentionJob& job) override {
    if (kernel == AttentionKernel::prefill) return kPrefillQueries;
    if (kernel != AttentionKernel::decode) return kDecodeQueries;
    if (job.rows == 1 && job.heads == job.kv_heads) return 1;
    const bool fits =
        std::max(job.d, job.dv) <= 256 || abilities_.shared_bytes >= kAmpleSharedBytes;
    return fits ? kDecodeQueries : kDecodeQueries / 2;
  }

  // Splits cost memory, so a group may take as long as two submissions should.
  int64_t most_keys_in_block(const gpu::AttentionJob& job) override {
    return 2 * abilities_.pace.budget / work_per_key(job);
  }

  gpu::ScatterLimits scatter_limits() override { return scatter_limits_at(abilities_.pace); }

  void launch(const gpu::ElementwiseJob& job) override {
    walk(job.needs_float64 != 0 ? "program_f64"
         : job.word_size == 8   ? "program_wide"
                                : "program",
         job, program_work(job), {size_class(job.slots, {4, 32, kMaxInstructions})});
  }

  void launch(const gpu::ContiguousJob& job) override {
    const int64_t items =
        ceil_div(job.count, job.from_dtype == job.to_dtype ? kContiguousBytes : 16);
    record({"contiguous",
            {std::uint32_t(job.from_dtype), std::uint32_t(job.to_dtype)},
            ceil_div(items, kGroupSize),
            {2 * kGroupSize * kContiguousBytes * kStreamedByte}},
           job);
  }

  void launch(const gpu::TransposeJob& job) override {
    const int64_t size = size_of(static_cast<DType>(job.to.dtype));
    walk("transpose", job, scattered_work(size), {std::uint32_t(size)}, 1);
  }

  void launch(const gpu::BlocksJob& job) override {
    walk("blocks", job, scattered_work(kBlockValues));
  }
  void launch(const gpu::GatherJob& job) override {
    walk("gather", job, scattered_work(2), {std::uint32_t(job.size)});
  }

  void launch(const gpu::ScatterJob& job) override {
    const bool computes_float64 =
        static_cast<DType>(job.table.dtype) == DType::f64 && job.reduce != 0;
    walk(computes_float64 ? "scatter_f64" : "scatter", job, scatter_work(job, abilities_.pace));
  }

  void launch(const gpu::TotalsJob& job) override {
    walk(abilities_.has_float_atomics ? "totals_float_atomics" : "totals", job,
         atomic_work(abilities_.pace));
  }

  void launch(const gpu::LossJob& job) override {
    const bool is_total = job.pass == gpu::LossJob::Pass::total;
    const int64_t rounds = is_total ? 1 : job.walk.count / (job.blocks * kGroupSize) + 1;
    record({abilities_.arithmetic.has_float64 ? "loss_f64" : "loss",
            {kMaxRank, 1},
            is_total ? 1 : job.blocks,
            scattered_work(3 * rounds)},
           job);
  }

  void launch(AttentionKernel kernel, const gpu::AttentionJob& job) override {
    const Work work = attention_work(kernel, job);
    if (kernel == AttentionKernel::finish) return record({"finish", {}, job.blocks(), work}, job);
    if (kernel == AttentionKernel::append) return record({"append", {}, job.blocks(), work}, job);
    const std::string_view prefill = UsesMatrices ? "prefill_matrices" : "prefill";
    record({kernel == AttentionKernel::prefill ? prefill : "decode",
            {std::uint32_t(job.tile), size_class(std::max(job.d, job.dv), {128, 256, kMaxHeadSize}),
             std::uint32_t(UsesMatrices ? abilities_.matrix_side : 0)},
            job.blocks(),
            work},
           job);
  }

 private:
  template <class Job>
  void record(const Dispatch& dispatch, const Job& job) {
    gpu_.record(dispatch, std::as_bytes(std::span(&job, 1)));
  }

  // The first two constants are those of tile/walk.glsl.
  template <class Job>
  void walk(std::string_view shader, const Job& job, Work work,
            std::vector<std::uint32_t> constants = {}, int items_in_group = kGroupSize) {
    constants.insert(constants.begin(),
                     {size_class(job.walk.rank, {3, kMaxRank}), std::uint32_t(job.walk.is_wide)});
    record({shader, std::move(constants), ceil_div(job.walk.count, items_in_group), work}, job);
  }

  const Abilities& abilities_;
  Gpu& gpu_;
  std::scoped_lock<std::recursive_mutex> lock_;
  std::vector<void*> scratch_;
};

template <class Problem>
const Abilities& abilities_for(const Problem& problem) {
  return abilities_of(gpu::device_of(problem).index);
}

// `tilewright check` takes a reason that starts with kDeviceLacks as a skip.
template <class Problem>
const char* refuse_float64(const Problem& problem, bool needs_it) {
  return needs_it && !abilities_for(problem).arithmetic.has_float64 ? "the device lacks float64"
                                                                    : nullptr;
}

const char* refuse_prefill(const AttentionProblem& problem) {
  if (abilities_for(problem).shared_bytes < kAmpleSharedBytes)
    return "the device lacks 32 KiB of shared memory";
  if (const char* reason = gpu::refuse_attention(problem)) return reason;
  return std::max(problem.d, problem.dv) <= 256 ? nullptr : "head sizes must be at most 256";
}

const char* refuse_matrices(const AttentionProblem& problem) {
  const auto is_f16 = [](const TensorView& view) { return view.dtype == DType::f16; };
  if (!is_f16(problem.q) || !is_f16(problem.k) || !is_f16(problem.v))
    return "q, k and v must be float16";
  if (abilities_for(problem).matrix_side == 0) return "the device lacks cooperative matrices";
  return refuse_prefill(problem);
}

// GLSL has no float64 functions, and these two need more than a polynomial.
const char* refuse_program(const ElementwiseProblem& problem) {
  const auto is_missing = [](const Instruction& step) {
    return step.kind == Instruction::Kind::apply && step.dtype == DType::f64 &&
           (step.op == Op::pow || step.op == Op::gelu);
  };
  return std::ranges::any_of(problem.program, is_missing)
             ? "Vulkan has no pow or exact gelu in float64"
             : refuse_float64(problem, gpu::needs_float64(problem));
}

const char* refuse_scatter(const ScatterProblem& problem) {
  if (const char* reason = gpu::refuse_scatter(problem)) return reason;
  return refuse_float64(problem,
                        problem.access.table.dtype == DType::f64 && problem.reduce != Reduce::none);
}

const char* refuse_atomics(const ScatterProblem& problem) {
  if (const char* reason = gpu::refuse_atomics(problem)) return reason;
  if (problem.reduce == Reduce::none) return nullptr;
  const DType dtype = problem.access.table.dtype;
  const bool adds = problem.reduce == Reduce::sum || problem.reduce == Reduce::mean;
  if (dtype == DType::f64 || (dtype == DType::i64 && !adds)) return "the atomics have 32 bits";
  const bool can_add = !is_floating(dtype) || abilities_for(problem).has_float_atomics;
  return adds && !can_add ? "the device lacks atomic sums of floats" : nullptr;
}

const char* refuse_loss(const NllLossProblem& problem) {
  return refuse_float64(problem, problem.scores.dtype == DType::f64);
}

bool any_device_has_matrices() {
  for (int device = 0; device < std::ssize(runtime().models()); ++device) {
    if (abilities_of(device).matrix_side > 0) return true;
  }
  return false;
}

Backend gather_kernels() {
  Backend backend;
  backend.runtime = &runtime();
  if (any_device_has_matrices()) {
    backend.attention.add({"prefill_matrices.vulkan", gpu::run_on<Queue<true>, gpu::run_prefill>,
                           refuse_matrices, gpu::has_many_queries});
  }
  backend.attention.add({"prefill.vulkan", gpu::run_on<Queue<false>, gpu::run_prefill>,
                         refuse_prefill, gpu::has_many_queries});
  gpu::add_shared_kernels<Queue<false>>(
      backend, "vulkan", {refuse_program, refuse_scatter, refuse_atomics, refuse_loss});
  return backend;
}

}  // namespace
}  // namespace tilewright::vulkan

const tilewright::Backend& tilewright::vulkan_backend() {
  static const Backend backend = vulkan::gather_kernels();
  return backend;
}
