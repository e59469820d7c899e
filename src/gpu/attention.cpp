#include <utility>

#include "gpu/layout.hpp"
#include "gpu/plans.hpp"

namespace tilewright::gpu {
namespace {

// A shorter key range is not worth its merge.
constexpr int64_t kLeastSplitKeys = 128;
constexpr int64_t kMostSplits = 64;

// For [batch..., heads, rows, columns].
Operand operand_of(const std::optional<TensorView>& given) {
  if (!given) return {};
  const TensorView& view = *given;
  const int64_t size = size_of(view.dtype);
  const int heads = view.rank() - 3;
  Operand operand{address(data_of(view)),           {},
                  view.strides[heads] * size,       view.strides[heads + 1] * size,
                  view.strides[heads + 2] * size,   0,
                  static_cast<int32_t>(view.dtype), 0};
  Address starts = operand.data | operand.head_stride | operand.row_stride;
  for (int axis = 0; axis < heads; ++axis) {
    operand.batch_strides[axis] = view.strides[axis] * size;
    starts |= operand.batch_strides[axis];
  }
  operand.is_aligned = operand.column_stride == size && starts % kWidestAccess == 0 ? 1 : 0;
  return operand;
}

Operand cache_operand(const TensorView& view, const Batching& batching) {
  Operand operand = operand_of(view);
  if (batching.page_table) operand.page_stride = std::exchange(operand.batch_strides[0], 0);
  return operand;
}

// For [batch...], or with `has_columns` [batch, columns].
Operand index_operand(std::optional<TensorView> view, bool has_columns = false) {
  for (int added = has_columns ? 1 : 0; view && added < 3; ++added) {
    view = unsqueeze(*view, has_columns ? 1 : view->rank());
  }
  return operand_of(view);
}

AttentionJob job_for(const Batching& batching, Queue& queue) {
  if (batching.q_offsets && batching.batch[0] == 0) {
    fail<ValueError>("attention", "q_offsets must run from 0 to ", batching.rows,
                     ", got no sequence");
  }
  AttentionJob job{};
  job.q_offsets = index_operand(batching.q_offsets);
  job.kv_offsets = index_operand(batching.kv_offsets);
  job.kv_lengths = index_operand(batching.kv_lengths);
  job.page_table = index_operand(batching.page_table, /*has_columns=*/true);
  std::ranges::fill(job.batch, 1);
  std::ranges::copy(batching.batch, job.batch);
  job.entries = element_count(batching.batch);
  job.rows = batching.rows;
  job.keys = batching.keys;
  job.pages = batching.pages;
  job.most_rows = batching.most_rows;
  job.most_keys = batching.most_keys;
  job.left = job.right = kUnbounded;
  job.page_size = static_cast<int32_t>(std::clamp<int64_t>(batching.page_size, 1, INT32_MAX));
  job.page_divisor = divisor_of(job.page_size);
  job.splits = 1;
  job.fault = queue.fault();
  return job;
}

void check_grid(const AttentionJob& job) {
  if (job.blocks() > INT32_MAX)
    fail<NotImplementedError>("attention", "there are too many queries");
}

// Packed sequences each get one tile more than their queries fill, so that a block can find its
// sequence from the offsets alone.
void cut_into_tiles(AttentionJob& job, AttentionKernel kernel, Queue& queue) {
  job.tile = queue.tile_of(kernel, job);
  const int64_t queries = job.rows * (job.heads / job.kv_heads);
  job.tiles =
      job.q_offsets.data != 0 ? queries / job.tile + job.entries : ceil_div(queries, job.tile);
  check_grid(job);
}

void allocate_states(AttentionJob& job, int64_t splits, Queue& queue) {
  job.states = (job.q_offsets.data != 0 ? 1 : job.entries) * job.rows * job.heads;
  const int64_t bytes = splits * job.states * int64_t{sizeof(float)};
  job.state_values = address(queue.scratch(bytes * (job.dv + 2)));
  job.state_maxes = job.state_values + bytes * job.dv;
  job.state_sums = job.state_maxes + bytes;
}

void finish(AttentionJob job, int64_t splits, Queue& queue) {
  job.splits = 1;
  cut_into_tiles(job, AttentionKernel::finish, queue);
  job.parts = static_cast<int32_t>(splits);
  queue.launch(AttentionKernel::finish, job);
}

void run(const AttentionProblem& problem, AttentionKernel kernel, Queue& queue) {
  AttentionJob job = job_for(problem, queue);
  job.q = operand_of(problem.q);
  job.k = cache_operand(problem.k, problem);
  job.v = cache_operand(problem.v, problem);
  job.lse = operand_of(problem.lse);
  job.mask = operand_of(problem.mask);
  job.alibi_slopes = operand_of(problem.alibi_slopes);
  job.sinks = operand_of(problem.sinks);
  for (int i = 0; i < 2; ++i) job.biases[i] = operand_of(problem.biases[i]);
  job.left = problem.left;
  job.right = problem.right;
  job.first_position = problem.first_position.value_or(0);
  job.has_first_position = problem.first_position ? 1 : 0;
  job.heads = static_cast<int32_t>(problem.heads);
  job.kv_heads = static_cast<int32_t>(problem.kv_heads);
  job.d = static_cast<int32_t>(problem.d);
  job.dv = static_cast<int32_t>(problem.dv);
  job.scale = problem.scale;
  job.softcap = problem.softcap;
  job.has_addends =
      problem.mask || problem.biases[0] || problem.biases[1] || problem.alibi_slopes ? 1 : 0;
  job.may_hide_keys =
      job.has_addends != 0 || job.left < kUnbounded || job.right < kUnbounded ? 1 : 0;
  cut_into_tiles(job, kernel, queue);

  // Few blocks would leave most of the device idle, so their keys are split.
  const int64_t wanted = std::min(queue.blocks_to_fill() / job.blocks(), kMostSplits);
  const int64_t needed = ceil_div(job.reach(), queue.most_keys_in_block(job));
  const int64_t splits =
      std::max<int64_t>({std::min(wanted, problem.keys / kLeastSplitKeys), needed, 1});
  job.splits = static_cast<int32_t>(splits);
  check_grid(job);
  if (splits > 1) allocate_states(job, splits, queue);
  job.out = operand_of(problem.out);
  queue.launch(kernel, job);
  if (splits > 1) finish(job, splits, queue);
}

// With at least a heads and a rows axis before the last.
TensorView with_heads(TensorView view) {
  while (view.rank() < 3) view = unsqueeze(view, 0);
  return view;
}

bool fits_32_bits(const Batching& batching, int64_t heads) {
  constexpr int64_t kMost = INT32_MAX / 2;
  return heads <= kMost && batching.rows <= kMost / std::max<int64_t>(heads, 1) &&
         batching.keys <= kMost;
}

constexpr const char* kTooLong = "keys, and heads times rows, must be fewer than 2^30";

}  // namespace

const char* refuse_attention(const AttentionProblem& problem) {
  if (problem.q.dtype == DType::f64) return "q must be float32, float16 or bfloat16, got float64";
  if (const char* reason = refuse_formats({problem.k.dtype, problem.v.dtype})) return reason;
  return fits_32_bits(problem, problem.heads) ? nullptr : kTooLong;
}

void run_prefill(const AttentionProblem& problem, Queue& queue) {
  run(problem, AttentionKernel::prefill, queue);
}

void run_decode(const AttentionProblem& problem, Queue& queue) {
  run(problem, AttentionKernel::decode, queue);
}

const char* refuse_merge(const MergeProblem& problem) {
  if (problem.out.dtype == DType::f64)
    return "outs must be float32, float16 or bfloat16, got float64";
  return element_count(problem.lse.sizes) <= INT32_MAX / 2 ? nullptr : kTooLong;
}

// The parts are copied into the states of a split attention, each with a sum of 1.
void run_merge(const MergeProblem& problem, Queue& queue) {
  const TensorView out = with_heads(problem.out);
  const int rank = out.rank();
  AttentionJob job =
      job_for({.batch = drop_last(out.sizes, 3), .rows = out.sizes[rank - 2]}, queue);
  job.heads = job.kv_heads = static_cast<int32_t>(out.sizes[rank - 3]);
  job.dv = static_cast<int32_t>(out.sizes[rank - 1]);
  job.out = operand_of(out);
  job.lse = operand_of(with_heads(unsqueeze(problem.lse, problem.lse.rank())));
  const int64_t parts = std::ssize(problem.outs);
  allocate_states(job, parts, queue);
  job.state_sums = 0;

  const auto copy_part = [&](const TensorView& part, Address states, int64_t number) {
    const TensorView source = transpose(with_heads(part), rank - 3, rank - 2);
    void* storage = reinterpret_cast<void*>(states);  // NOLINT(performance-no-int-to-ptr)
    const Dims& sizes = source.sizes;
    copy_within(queue, source,
                {storage, number * element_count(sizes), DType::f32, queue.device, sizes,
                 contiguous_strides(sizes)});
  };
  for (int64_t part = 0; part < parts; ++part) {
    copy_part(problem.outs[part], job.state_values, part);
    copy_part(unsqueeze(problem.lses[part], problem.lse.rank()), job.state_maxes, part);
  }
  finish(job, parts, queue);
}

const char* refuse_append(const AppendProblem& problem) {
  return refuse_formats({problem.sources[0].dtype, problem.sources[1].dtype,
                         problem.caches[0].dtype, problem.caches[1].dtype});
}

void run_append(const AppendProblem& problem, Queue& queue) {
  for (int which = 0; which < 2; ++which) {
    const TensorView& source = problem.sources[which];
    const bool lacks_sequences = problem.q_offsets && problem.rows > 0 && problem.batch[0] == 0;
    if (element_count(source.sizes) == 0 && !lacks_sequences) continue;
    if (!fits_32_bits(problem, source.sizes[1])) fail<NotImplementedError>("append_kv", kTooLong);
    AttentionJob job = job_for(problem, queue);
    job.q = operand_of(source);
    job.k = cache_operand(problem.caches[which], problem);
    job.heads = job.kv_heads = static_cast<int32_t>(source.sizes[1]);
    job.d = static_cast<int32_t>(row_length(source));
    cut_into_tiles(job, AttentionKernel::append, queue);
    queue.launch(AttentionKernel::append, job);
  }
}

}  // namespace tilewright::gpu
