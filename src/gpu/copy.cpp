#include "gpu/layout.hpp"
#include "gpu/plans.hpp"

namespace tilewright::gpu {
namespace {

bool has_blocks(const CopyProblem& problem) {
  return is_quantized(problem.source.dtype) || is_quantized(problem.destination.dtype);
}

bool is_narrow_float(DType dtype) { return is_floating(dtype) && dtype != DType::f64; }

// The axis, other than the innermost, along which the source is dense. Zero if there is none.
int dense_source_axis(const LoopNest& nest, DType dtype) {
  for (int axis = 1; axis < nest.rank; ++axis) {
    if (nest.strides[1][axis] == size_of(dtype)) return axis;
  }
  return 0;
}

// The view with one element for every 32 values.
TensorView by_blocks(const TensorView& view) {
  if (is_quantized(view.dtype)) return view;
  const int last = view.rank() - 1;
  return slice(view, last, 0, view.sizes[last] / kBlockValues, kBlockValues);
}

}  // namespace

const char* refuse_contiguous(const CopyProblem& problem) {
  const TensorView& from = problem.source;
  const TensorView& to = problem.destination;
  if (const char* reason = refuse_formats({from.dtype, to.dtype})) return reason;
  if (from.dtype != to.dtype && !(is_narrow_float(from.dtype) && is_narrow_float(to.dtype))) {
    return "the dtypes must be equal, or float32, float16 or bfloat16";
  }
  const std::array views{&to, &from};
  const Loops loops(to.sizes, views);
  const auto is_aligned = [&](int which) {
    return loops.operand(which, kWidestAccess).access == Access::aligned;
  };
  return loops.walk().rank == 1 && is_aligned(0) && is_aligned(1)
             ? nullptr
             : "both tensors must be dense in one order, and aligned to 16 bytes";
}

void copy_contiguous(const CopyProblem& problem, Queue& queue) {
  const std::array views{&problem.destination, &problem.source};
  const Loops loops(problem.destination.sizes, views);
  const Strided to = loops.operand(0);
  const Strided from = loops.operand(1);
  ContiguousJob job{from.data, to.data, loops.nest.sizes[0], from.dtype, to.dtype};
  if (from.dtype == to.dtype) {
    job.count *= size_of(problem.source.dtype);
    job.from_dtype = job.to_dtype = static_cast<int32_t>(DType::u8);
  }
  queue.launch(job);
}

const char* refuse_transposed(const CopyProblem& problem) {
  const DType dtype = problem.source.dtype;
  if (dtype != problem.destination.dtype || has_blocks(problem)) {
    return "the tensors must have one plain dtype";
  }
  const LoopNest nest(problem.destination.sizes, std::array{&problem.destination, &problem.source});
  const int axis = dense_source_axis(nest, dtype);
  constexpr int64_t kShortestSide = 8;
  return axis != 0 && std::min(nest.sizes[0], nest.sizes[axis]) >= kShortestSide
             ? nullptr
             : "the tensors must be dense along different axes of at least 8 elements";
}

void copy_transposed(const CopyProblem& problem, Queue& queue) {
  const std::array views{&problem.destination, &problem.source};
  Loops loops(problem.destination.sizes, views);
  LoopNest& nest = loops.nest;
  const int axis = dense_source_axis(nest, problem.source.dtype);
  for (int64_t* list : {nest.sizes, nest.strides[0], nest.strides[1]})
    std::swap(list[1], list[axis]);
  queue.launch(TransposeJob{loops.walk(TransposeJob::kSide, 2), loops.operand(0), loops.operand(1),
                            nest.sizes[0], nest.sizes[1]});
}

const char* refuse_blocks(const CopyProblem& problem) {
  if (!has_blocks(problem)) return "one tensor must be quantised";
  return refuse_formats({problem.source.dtype, problem.destination.dtype});
}

void copy_blocks(const CopyProblem& problem, Queue& queue) {
  const TensorView& out = problem.destination;
  const TensorView to = by_blocks(out);
  const TensorView from = by_blocks(problem.source);
  const std::array views{&to, &from};
  const Loops loops(to.sizes, views);
  const auto value_stride = [](const TensorView& view) {
    return view.strides[view.rank() - 1] * size_of(view.dtype);
  };
  queue.launch(BlocksJob{loops.walk(), loops.operand(0), loops.operand(1), value_stride(out),
                         value_stride(problem.source)});
}

const char* refuse_strided(const CopyProblem& problem) {
  // This is the last kernel to be asked, so its reason is the one that users see.
  if (const char* reason = refuse_formats({problem.source.dtype, problem.destination.dtype}))
    return reason;
  return has_blocks(problem) ? "the tensors must not be quantised" : nullptr;
}

void copy_strided(const CopyProblem& problem, Queue& queue) {
  TensorView from = problem.source;
  TensorView to = problem.destination;
  if (from.dtype == to.dtype && is_floating(to.dtype)) {
    // As integers, every bit is kept.
    const int64_t size = size_of(to.dtype);
    from.dtype = to.dtype = size == 8 ? DType::i64 : size == 4 ? DType::i32 : DType::i16;
  }
  const std::array<const TensorView*, 2> tensors{&to, &from};
  const Instruction load{Instruction::Kind::load, {}, from.dtype, 0, {1}, {}};
  const std::int16_t result = 0;
  ElementwiseProblem program{to.sizes, tensors, {&load, 1}, {&result, 1}};
  run_elementwise(program, queue);
}

}  // namespace tilewright::gpu
