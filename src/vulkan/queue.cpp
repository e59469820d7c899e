// Chooses the shader and its constants for each job.

#include "gpu/plans.hpp"
#include "vulkan/device.hpp"

namespace tilewright::vulkan {
namespace {

using gpu::AttentionKernel;

// As in the shaders.
constexpr int kGroupSize = 64;
constexpr int kPrefillQueries = 16;
constexpr int kDecodeQueries = 4;
constexpr int kContiguousBytes = 64;  // Or 16 values, for each invocation.

// The smallest of some sizes that is enough. Few sizes mean few pipelines to compile.
std::uint32_t size_class(int64_t needed, std::initializer_list<std::uint32_t> sizes) {
  return *std::ranges::lower_bound(sizes, needed);
}

template <bool UsesMatrices>
class Queue final : public gpu::Queue {
 public:
  Queue(Device on, Context& in) : gpu::Queue(on, in), gpu_(gpu_at(on.index)), lock_(gpu_.mutex) {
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
  int64_t blocks_to_fill() override { return abilities_of(device.index).is_software ? 16 : 256; }
  int most_lanes() override { return 4; }

  int tile_of(AttentionKernel kernel, const gpu::AttentionJob& job) override {
    if (kernel == AttentionKernel::prefill) return kPrefillQueries;
    const bool has_one_query = job.rows == 1 && job.heads == job.kv_heads;
    return kernel == AttentionKernel::decode && has_one_query ? 1 : kDecodeQueries;
  }

  void launch(const gpu::ElementwiseJob& job) override {
    const bool is_wide = job.word_size == 8;
    // A float's power is computed in float64.
    const bool needs_float64 = job.has_float64 != 0 || job.has_float_power != 0;
    walk(needs_float64 ? float64_shader("program_f64")
         : is_wide     ? "program_wide"
                       : "program",
         job, {size_class(job.slots, {4, 32, kMaxInstructions})});
  }

  void launch(const gpu::ContiguousJob& job) override {
    const int64_t items =
        ceil_div(job.count, job.from_dtype == job.to_dtype ? kContiguousBytes : 16);
    record({"contiguous",
            {std::uint32_t(job.from_dtype), std::uint32_t(job.to_dtype)},
            ceil_div(items, kGroupSize)},
           job);
  }

  void launch(const gpu::TransposeJob& job) override {
    walk("transpose", job, {std::uint32_t(size_of(static_cast<DType>(job.to.dtype)))}, 1);
  }

  void launch(const gpu::BlocksJob& job) override { walk("blocks", job); }
  void launch(const gpu::GatherJob& job) override {
    walk("gather", job, {std::uint32_t(job.size)});
  }

  void launch(const gpu::ScatterJob& job) override {
    const bool computes_float64 =
        static_cast<DType>(job.table.dtype) == DType::f64 && job.reduce != 0;
    walk(computes_float64 ? float64_shader("scatter_f64") : "scatter", job);
  }

  void launch(const gpu::LossJob& job) override {
    using Pass = gpu::LossJob::Pass;
    const bool is_wide = abilities_of(device.index).has_float64 ||
                         static_cast<DType>(job.scores.dtype) == DType::f64;
    record({is_wide ? float64_shader("loss_f64") : "loss",
            {kMaxRank, 1},
            job.pass == Pass::total ? 1 : job.blocks},
           job);
  }

  void launch(AttentionKernel kernel, const gpu::AttentionJob& job) override {
    if (kernel == AttentionKernel::finish) return record({"finish", {}, job.blocks()}, job);
    if (kernel == AttentionKernel::append) return record({"append", {}, job.blocks()}, job);
    const std::string_view prefill = UsesMatrices ? "prefill_matrices" : "prefill";
    record({kernel == AttentionKernel::prefill ? prefill : "decode",
            {std::uint32_t(job.tile), size_class(std::max(job.d, job.dv), {128, 256, kMaxHeadSize}),
             std::uint32_t(UsesMatrices ? abilities_of(device.index).matrix_side : 0)},
            job.blocks()},
           job);
  }

 private:
  std::string_view float64_shader(std::string_view name) const {
    if (!abilities_of(device.index).has_float64)
      fail<NotImplementedError>("vulkan", "this op needs float64, which ", device, " lacks");
    return name;
  }

  template <class Job>
  void record(const Dispatch& dispatch, const Job& job) {
    gpu_.record(dispatch, std::as_bytes(std::span(&job, 1)));
  }

  // The first two constants are those of tile/walk.glsl.
  template <class Job>
  void walk(std::string_view shader, const Job& job, std::vector<std::uint32_t> constants = {},
            int items_in_group = kGroupSize) {
    constants.insert(constants.begin(),
                     {size_class(job.walk.rank, {3, kMaxRank}), std::uint32_t(job.walk.is_wide)});
    record({shader, std::move(constants), ceil_div(job.walk.count, items_in_group)}, job);
  }

  Gpu& gpu_;
  std::scoped_lock<std::recursive_mutex> lock_;
  std::vector<void*> scratch_;
};

const char* refuse_prefill(const AttentionProblem& problem) {
  if (const char* reason = gpu::refuse_attention(problem)) return reason;
  return std::max(problem.d, problem.dv) <= 256 ? nullptr : "head sizes must be at most 256";
}

const char* refuse_matrices(const AttentionProblem& problem) {
  const auto is_f16 = [](const TensorView& view) { return view.dtype == DType::f16; };
  if (!is_f16(problem.q) || !is_f16(problem.k) || !is_f16(problem.v))
    return "q, k and v must be float16";
  if (abilities_of(problem.q.device.index).matrix_side == 0)
    return "the device has no cooperative matrices";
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
             : nullptr;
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
  gpu::add_shared_kernels<Queue<false>>(backend, "vulkan", refuse_program);
  return backend;
}

}  // namespace
}  // namespace tilewright::vulkan

const tilewright::Backend& tilewright::vulkan_backend() {
  static const Backend backend = vulkan::gather_kernels();
  return backend;
}
