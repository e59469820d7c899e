// From products to scores, and from unfinished softmaxes to results.
#pragma once

#include "cuda/attention/block.cuh"

namespace tilewright::cuda {

TW_DEVICE float exp_nonpositive(float x) { return fast_exp2(x * 1.44269504F); }

// As an addend, this NaN hides a key whatever its score is.
inline constexpr uint32_t kHiddenBits = 0xffffffffU;

// The biases and ALiBi of one score, or kHiddenBits if the mask or a bias hides it.
TW_DEVICE float addend_of(const AttentionJob& job, const Block& block, Query query, int key) {
  if (job.mask.data != 0 &&
      at<std::uint8_t>(row_of(job.mask, block.mask, query) + key * job.mask.column_stride) == 0) {
    return from_bits<float>(kHiddenBits);
  }
  float sum = 0;
  TW_ROLLED
  for (int i = 0; i < 2; ++i) {
    const Operand& bias = job.biases[i];
    if (bias.data == 0) continue;
    const float value =
        load_float(row_of(bias, block.biases[i], query), bias.column_stride, key, bias.dtype);
    if (value == -kInfinity) return from_bits<float>(kHiddenBits);
    sum += value;
  }
  if (const Operand& slopes = job.alibi_slopes; slopes.data != 0) {
    const auto distance = static_cast<float>(block.first_position + query.row - key);
    sum -=
        load_float(row_of(slopes, block.alibi_slopes, query), 0, 0, slopes.dtype) * fabsf(distance);
  }
  return sum == sum ? sum : from_bits<float>(kHiddenBits >> 1);
}

TW_DEVICE float with_addend(float score, float addend) {
  return to_bits<uint32_t>(addend) == kHiddenBits ? -kInfinity : score + addend;
}

TW_DEVICE float soft_cap(float score, float cap) { return tanhf(score * (1 / cap)) * cap; }

// For a key that the query's window reaches.
TW_OUT_OF_LINE float adjust_score(const AttentionJob& job, const Block& block, int number, int key,
                                  float score) {
  if (job.softcap != 0) score = soft_cap(score, job.softcap);
  return job.has_addends != 0 ? with_addend(score, addend_of(job, block, block.query(number), key))
                              : score;
}

// With weights e^(score - max), `sum` is their sum. Before any key, max is the lowest finite float:
// minus infinity would make hidden keys NaN.
struct Softmax {
  float max = kLowestFloat;
  float sum = 0;

  // Raises the maximum, and returns the factor for all that was summed so far.
  TW_DEVICE float raise_to(float largest) {
    const float new_max = fmaxf(max, largest);
    const float factor = exp_nonpositive(max - new_max);
    max = new_max;
    sum *= factor;
    return factor;
  }

  TW_DEVICE float weight_of(float score) const { return exp_nonpositive(score - max); }
};

TW_DEVICE int64_t state_of(const AttentionJob& job, const Block& block, Query query, int split) {
  return split * job.states + block.first_state + int64_t{query.row} * job.heads + query.head;
}

// A whole warp writes one query's result, or its split's state. value_at(column) is the weighted
// sum of V.
template <class ValueAt>
TW_DEVICE void finish_query(const AttentionJob& job, const Block& block, int number,
                            Softmax softmax, ValueAt value_at) {
  const Query query = block.query(number);
  Address row = row_of(job.out, block.out, query);
  int64_t stride = job.out.column_stride;
  int dtype = job.out.dtype;
  float factor = 1;
  if (job.splits > 1) {
    const int64_t state = state_of(job, block, query, block.split);
    row = job.state_values + state * job.dv * sizeof(float);
    stride = sizeof(float);
    dtype = static_cast<int>(DType::f32);
    if (lane_number() == 0) {
      at<float>(job.state_maxes + state * sizeof(float)) = softmax.max;
      at<float>(job.state_sums + state * sizeof(float)) = softmax.sum;
    }
  } else {
    if (job.sinks.data != 0) {
      const float sink = load_float(row_of(job.sinks, block.sinks, query), 0, 0, job.sinks.dtype);
      factor = softmax.raise_to(sink);
      softmax.sum += softmax.weight_of(sink);
    }
    // A sum of zero means that no key was visible.
    factor = softmax.sum == 0 ? 0 : factor / softmax.sum;
    if (job.lse.data != 0 && lane_number() == 0) {
      at<float>(row_of(job.lse, block.lse, query)) =
          softmax.sum == 0 ? -kInfinity : softmax.max + logf(softmax.sum);
    }
  }
  for (int column = lane_number(); column < job.dv; column += kWarp) {
    store_float(row + column * stride, dtype, value_at(column) * factor);
  }
}

// Merges `parts` unfinished softmaxes of a query and finishes it.
template <class SoftmaxOf, class ValueOf>
TW_DEVICE void merge_query(const AttentionJob& job, const Block& block, int number, int parts,
                           SoftmaxOf softmax_of, ValueOf value_of) {
  Softmax merged;
  for (int part = lane_number(); part < parts; part += kWarp)
    merged.max = fmaxf(merged.max, softmax_of(part).max);
  merged.max = max_lanes(merged.max);
  for (int part = lane_number(); part < parts; part += kWarp) {
    merged.sum += softmax_of(part).sum * merged.weight_of(softmax_of(part).max);
  }
  merged.sum = sum_lanes(merged.sum);
  finish_query(job, block, number, merged, [&](int column) {
    float value = 0;
    for (int part = 0; part < parts; ++part) {
      // A part that saw no key does not count, whatever its values are.
      const float max = softmax_of(part).max;
      if (max != -kInfinity) value = fmaf(value_of(part, column), merged.weight_of(max), value);
    }
    return value;
  });
}

}  // namespace tilewright::cuda
