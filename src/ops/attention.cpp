#include "tilewright/attention.hpp"

#include <cmath>

#include "ops/arguments.hpp"
#include "ops/attention_problem.hpp"

namespace tilewright {
namespace {

// The size of an axis counted from the end, or 1 if the view has no such axis.
int64_t size_from_end(const TensorView& view, int place) {
  return place <= view.rank() ? view.sizes[view.rank() - place] : 1;
}

void check_operand(Arguments& check, std::string_view name, const TensorView& view,
                   const TensorView& q) {
  check.input(name, view);
  check.floating(name, view);
  if (view.dtype != q.dtype && size_of(view.dtype) >= size_of(q.dtype)) {
    check.fail<TypeError>(name, " must be ", q.dtype, " like q, or narrower, got ", view.dtype);
  }
  if (view.rank() < 2) check.fail(name, " must be [..., heads, rows, d], got ", view.sizes);
  const int64_t head_size = size_from_end(view, 1);
  if (head_size < 1 || head_size > kMaxHeadSize) {
    check.fail(name, " must have a head size of 1 to ", kMaxHeadSize, ", got ", head_size);
  }
}

// Fills in the problem's sizes and returns the result's shape.
Dims agree_on_sizes(Arguments& check, const TensorView& q, const TensorView& k, const TensorView& v,
                    AttentionProblem& problem) {
  check_operand(check, "q", q, q);
  check_operand(check, "k", k, q);
  check_operand(check, "v", v, q);
  problem.heads = size_from_end(q, 3);
  problem.rows = size_from_end(q, 2);
  problem.d = size_from_end(q, 1);
  problem.keys = size_from_end(k, 2);
  problem.dv = size_from_end(v, 1);
  if (size_from_end(k, 1) != problem.d) {
    check.fail("k must have q's head size, ", problem.d, ", got ", k.sizes);
  }
  if (size_from_end(v, 2) != problem.keys) {
    check.fail("v must have k's ", problem.keys, " keys, got ", v.sizes);
  }
  const auto kv_heads = broadcast_shapes({size_from_end(k, 3)}, {size_from_end(v, 3)});
  if (!kv_heads) check.fail("v must have k's ", size_from_end(k, 3), " heads, got ", v.sizes);
  problem.kv_heads = (*kv_heads)[0];
  if (problem.heads != 0 && (problem.kv_heads == 0 || problem.heads % problem.kv_heads != 0)) {
    check.fail("q's heads must be a multiple of the ", problem.kv_heads, " heads of k and v, got ",
               problem.heads);
  }
  auto batch = broadcast_shapes(drop_last(q.sizes, 3), drop_last(k.sizes, 3));
  if (batch) batch = broadcast_shapes(*batch, drop_last(v.sizes, 3));
  if (!batch) {
    check.fail("the batch dimensions of q, k and v must broadcast, got ", q.sizes, ", ", k.sizes,
               " and ", v.sizes);
  }
  problem.batch = *batch;
  const bool has_heads = std::max({q.rank(), k.rank(), v.rank()}) > 2;
  const Dims shape = has_heads ? append(*batch, {problem.heads, problem.rows, problem.dv})
                               : Dims{problem.rows, problem.dv};
  check.shape("the result", shape);
  return shape;
}

void read_scalars(const Arguments& check, const AttentionOptions& options,
                  AttentionProblem& problem) {
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(problem.d)));
  problem.scale = static_cast<float>(scale);
  if (!std::isfinite(problem.scale)) check.fail("scale must be a finite float32, got ", scale);
  if (options.softcap) {
    problem.softcap = static_cast<float>(*options.softcap);
    if (!std::isnormal(problem.softcap) || problem.softcap < 0) {
      check.fail("softcap must be a positive, finite float32, got ", *options.softcap);
    }
  }
  problem.left = std::min(options.window.left.value_or(kUnbounded), kUnbounded);
  problem.right = std::min(options.window.right.value_or(kUnbounded), kUnbounded);
  if (problem.left < 0 || problem.right < 0) {
    check.fail("window must not be negative, got ", std::min(problem.left, problem.right));
  }
  if (options.causal != Causal::none) problem.right = 0;
  problem.top_left = options.causal == Causal::top_left;
}

void read_tensors(Arguments& check, const AttentionOptions& options, AttentionProblem& problem) {
  const Dims per_head = append(problem.batch, {problem.heads});
  const Dims per_score = append(per_head, {problem.rows, problem.keys});
  const auto head_parameter = [&](std::string_view name, const TensorView& view) {
    check.floating(name, view);
    const int rank = per_head.size();
    return unsqueeze(unsqueeze(check.broadcast(name, view, per_head), rank), rank);
  };
  for (std::size_t i = 0; i < options.biases.size(); ++i) {
    if (const auto& bias = options.biases[i]) {
      check.floating("bias", *bias);
      problem.biases[i] = check.broadcast("bias", *bias, per_score);
    }
  }
  if (options.mask) {
    check.dtype("mask", *options.mask, DType::boolean);
    problem.mask = check.broadcast("mask", *options.mask, per_score);
  }
  if (options.alibi_slopes) {
    problem.alibi_slopes = head_parameter("alibi_slopes", *options.alibi_slopes);
  }
  if (options.sinks) problem.sinks = head_parameter("sinks", *options.sinks);
  if (options.kv_lengths) {
    check.index_dtype("kv_lengths", *options.kv_lengths);
    // With no batch dimension there is one entry, and its length may come as [1].
    const bool lone = problem.batch.size() == 0;
    problem.kv_lengths =
        check.broadcast("kv_lengths", *options.kv_lengths, lone ? Dims{1} : problem.batch);
  }
}

// Whether a result may share memory with an input other than q.
bool overlaps_keys_or_options(const TensorView& result, const AttentionProblem& problem) {
  for (const auto* input : {&problem.biases[0], &problem.biases[1], &problem.mask,
                            &problem.alibi_slopes, &problem.sinks, &problem.kv_lengths}) {
    if (*input && may_overlap(result, **input)) return true;
  }
  return may_overlap(result, problem.k) || may_overlap(result, problem.v);
}

}  // namespace

Dims attention_shape(const TensorView& q, const TensorView& k, const TensorView& v) {
  Arguments check("attention");
  AttentionProblem problem;
  return agree_on_sizes(check, q, k, v, problem);
}

void attention(const TensorView& q, const TensorView& k, const TensorView& v, const TensorView& out,
               const AttentionOptions& options, Context& context) {
  Arguments check("attention");
  AttentionProblem problem;
  const Dims shape = agree_on_sizes(check, q, k, v, problem);
  const auto canonical = [&](const TensorView& view, int64_t heads, int64_t rows, int64_t columns) {
    return broadcast_to(view, append(problem.batch, {heads, rows, columns}));
  };
  check.output("out", out, q.dtype, shape);
  problem.q = canonical(q, problem.heads, problem.rows, problem.d);
  problem.k = canonical(k, problem.kv_heads, problem.keys, problem.d);
  problem.v = canonical(v, problem.kv_heads, problem.keys, problem.dv);
  problem.out = canonical(out, problem.heads, problem.rows, problem.dv);
  read_scalars(check, options, problem);
  read_tensors(check, options, problem);

  // Kernels read a row of q before they write its result, so out may be q itself.
  problem.out_overlaps_input = overlaps_keys_or_options(out, problem) ||
                               (may_overlap(out, q) && !same_elements(problem.out, problem.q));
  if (const auto& lse = options.lse) {
    check.output("lse", *lse, DType::f32, drop_last(shape, 1));
    if (overlaps_keys_or_options(*lse, problem) || may_overlap(*lse, q) || may_overlap(*lse, out)) {
      check.fail("lse must not overlap another argument");
    }
    problem.lse = canonical(unsqueeze(*lse, lse->rank()), problem.heads, problem.rows, 1);
  }
  const Backend& backend = check.backend();
  if (element_count(shape) > 0) backend.attention.run(problem, context);
}

}  // namespace tilewright
