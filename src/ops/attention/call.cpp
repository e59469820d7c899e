#include "ops/attention/call.hpp"

#include <cmath>

#include "ops/attention/batching.hpp"

namespace tilewright {
namespace {

// The size of an axis counted from the end, or 1 if the view has no such axis.
int64_t size_from_end(const TensorView& view, int place) {
  return place <= view.rank() ? view.sizes[view.rank() - place] : 1;
}

}  // namespace

AttentionCall::AttentionCall(Arguments& arguments, const TensorView& q, const TensorView& k,
                             const TensorView& v, const AttentionOptions& options)
    : check(arguments) {
  check.floating("q", q);
  check_operand("q", q, q);
  check_operand("k", k, q);
  check_operand("v", v, q);
  read_batching(check, options, problem);
  const TensorView rows = arrange_rows(check, "q", q, problem);
  const TensorView keys = arrange_keys(check, "k", k, problem);
  const TensorView values = arrange_keys(check, "v", v, problem);
  agree_on_sizes(rows, keys, values);
  agree_on_batch(rows, keys, values);
  shape = shape_of_result(q, k, v);
  check.shape("the result", shape.sizes());
  problem.q = like_rows(q);
  problem.k = like_keys(k);
  problem.v = like_keys(v);
}

void AttentionCall::check_operand(std::string_view name, const TensorView& view,
                                  const TensorView& q) {
  check.input(name, view);
  if (!is_quantized(view.dtype)) {
    check.floating(name, view);
    if (view.dtype != q.dtype && size_of(view.dtype) >= size_of(q.dtype)) {
      check.fail<TypeError>(name, " must be ", q.dtype, " like q, or narrower, got ", view.dtype);
    }
  }
  if (view.rank() < 2) check.fail(name, " must be [..., heads, rows, d], got ", view.sizes);
  if (const int64_t head_size = row_length(view); head_size < 1 || head_size > kMaxHeadSize) {
    check.fail(name, " must have a head size of 1 to ", kMaxHeadSize, ", got ", head_size);
  }
}

void AttentionCall::agree_on_sizes(const TensorView& q, const TensorView& k, const TensorView& v) {
  problem.heads = size_from_end(q, 3);
  problem.rows = size_from_end(q, 2);
  problem.d = row_length(q);
  problem.keys = size_from_end(k, 2);
  problem.dv = row_length(v);
  if (row_length(k) != problem.d) {
    check.fail("k must have q's head size, ", problem.d, ", got ", row_length(k));
  }
  if (problem.page_table) {
    read_pages(check, k, v, problem);
  } else if (size_from_end(v, 2) != problem.keys) {
    check.fail("v must have k's ", problem.keys, " keys, got ", size_from_end(v, 2));
  }
  const auto kv_heads = broadcast_shapes({size_from_end(k, 3)}, {size_from_end(v, 3)});
  if (!kv_heads) {
    check.fail("v must have k's ", size_from_end(k, 3), " heads, got ", size_from_end(v, 3));
  }
  problem.kv_heads = (*kv_heads)[0];
  if (problem.heads != 0 && (problem.kv_heads == 0 || problem.heads % problem.kv_heads != 0)) {
    check.fail("q's heads must be a multiple of the ", problem.kv_heads, " heads of k and v, got ",
               problem.heads);
  }
}

void AttentionCall::agree_on_batch(const TensorView& q, const TensorView& k, const TensorView& v) {
  std::optional<Dims> batch = drop_last(q.sizes, 3);
  for (const TensorView* view : {&k, &v}) {
    if (batch && !problem.page_table) batch = broadcast_shapes(*batch, drop_last(view->sizes, 3));
  }
  if (!batch) {
    check.fail("the batch dimensions of q, k and v must broadcast, got ", q.sizes, ", ", k.sizes,
               " and ", v.sizes);
  }
  if (problem.batch.size() == 0) {
    problem.batch = *batch;
  } else if (!broadcasts_to(*batch, problem.batch)) {
    check.fail("the batch must be the ", problem.batch[0],
               " sequences of the offsets or the page table, got ", *batch);
  }
}

Shape AttentionCall::shape_of_result(const TensorView& q, const TensorView& k,
                                     const TensorView& v) const {
  const Shape::Source columns{v.storage, v.rank() - 1};
  if (problem.q_offsets || std::max({q.rank(), k.rank(), v.rank()}) == 2) {
    return Shape(q).without_last(1).then(problem.dv, columns);
  }
  Shape batch;
  if (problem.page_table) {
    batch = batch.then(*problem.page_table, 0);
  } else if (problem.kv_offsets) {
    batch = batch.then(problem.batch[0], {problem.kv_offsets->storage, 0, 1});
  } else {
    for (const TensorView* view : {&q, &k, &v}) {
      batch = *batch.broadcast_with(Shape(*view).without_last(3));
    }
  }
  const Shape heads = q.rank() > 2 ? batch.then(q, -3) : batch.then(1, {});
  return heads.then(q, -2).then(problem.dv, columns);
}

void AttentionCall::read_scalars(const AttentionOptions& options) {
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(problem.d)));
  problem.scale = static_cast<float>(scale);
  if (!std::isfinite(problem.scale)) check.fail("scale must be a finite float32, got ", scale);
  if (options.softcap) {
    problem.softcap = static_cast<float>(*options.softcap);
    if (!std::isnormal(problem.softcap) || problem.softcap < 0) {
      check.fail("softcap must be a positive, finite float32, got ", *options.softcap);
    }
  }
  if (options.precision != Precision::exact && options.precision != Precision::fast) {
    check.fail("precision must be exact or fast, got ", static_cast<int>(options.precision));
  }
  problem.precision = options.precision;
  problem.left = std::min(options.window.left.value_or(kUnbounded), kUnbounded);
  problem.right = std::min(options.window.right.value_or(kUnbounded), kUnbounded);
  if (problem.left < 0 || problem.right < 0) {
    check.fail("window must not be negative, got ", std::min(problem.left, problem.right));
  }
  if (options.causal != Causal::none) problem.right = 0;
  if (options.causal == Causal::top_left) problem.first_position = 0;
  if (const auto position = options.first_position) {
    constexpr int64_t kFarthest = int64_t{1} << 56;
    if (*position < -kFarthest || *position > kFarthest) {
      check.fail("first_position must be within 2^56 of zero, got ", *position);
    }
    problem.first_position = position;
  }
}

void AttentionCall::read_options(const AttentionOptions& options) {
  read_scalars(options);
  read_lengths(check, options, problem);
  for (std::size_t i = 0; i < options.biases.size(); ++i) {
    if (const auto& bias = options.biases[i]) {
      check.floating("bias", *bias);
      problem.biases[i] = like_scores("bias", *bias);
    }
  }
  if (options.mask) {
    check.dtype("mask", *options.mask, DType::boolean);
    problem.mask = like_scores("mask", *options.mask);
  }
  if (options.alibi_slopes)
    problem.alibi_slopes = like_heads("alibi_slopes", *options.alibi_slopes);
  if (options.sinks) problem.sinks = like_heads("sinks", *options.sinks);
}

TensorView AttentionCall::like_rows(const TensorView& view) const {
  return broadcast_to(arrange_rows(check, "q", view, problem),
                      append(problem.batch, {problem.heads, problem.rows, size_from_end(view, 1)}));
}

TensorView AttentionCall::like_lse(const TensorView& view) const {
  return like_rows(unsqueeze(view, view.rank()));
}

TensorView AttentionCall::like_keys(const TensorView& view) const {
  const TensorView keys = arrange_keys(check, "k", view, problem);
  return broadcast_to(keys,
                      append(problem.page_table ? Dims{problem.pages} : problem.batch,
                             {problem.kv_heads, size_from_end(keys, 2), size_from_end(keys, 1)}));
}

TensorView AttentionCall::like_scores(std::string_view name, const TensorView& view) {
  // Where the lengths are in a tensor, any padded size will do that covers them.
  const auto padded_size = [&](int place, int64_t& most) {
    const int64_t size = size_from_end(view, place);
    if (size != 1) most = std::min(most, size);
    return size;
  };
  const bool is_padded = !problem.kv_offsets && !problem.page_table;
  const int64_t rows = problem.q_offsets ? padded_size(2, problem.most_rows) : problem.rows;
  const int64_t keys = is_padded ? problem.keys : padded_size(1, problem.most_keys);
  return check.broadcast(name, view, append(problem.batch, {problem.heads, rows, keys}));
}

TensorView AttentionCall::like_heads(std::string_view name, const TensorView& view) {
  check.floating(name, view);
  const Dims per_head = append(problem.batch, {problem.heads});
  const int rank = per_head.size();
  return unsqueeze(unsqueeze(check.broadcast(name, view, per_head), rank), rank);
}

void list_inputs(Step& step, AttentionProblem& problem) {
  step.reads_in_place("q", problem.q);  // Kernels read a row of q before they write its result.
  step.reads("k", problem.k);
  step.reads("v", problem.v);
  for (auto& bias : problem.biases) step.reads("bias", bias);
  step.reads("mask", problem.mask);
  step.reads("alibi_slopes", problem.alibi_slopes);
  step.reads("sinks", problem.sinks);
  list_batching(step, problem);
}

}  // namespace tilewright
