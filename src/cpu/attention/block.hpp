// The contract between the driver, which cuts attention into blocks, and the kernels.
#pragma once

#include "cpu/attention/sequence.hpp"

namespace tilewright::cpu {

// Some queries against some keys. A block with several K/V heads has all the queries of each.
struct Block {
  Range kv_heads;
  Range queries;
  Range keys;

  int64_t query_count() const { return kv_heads.size() * queries.size(); }
};

// The unfinished softmax of consecutive queries. With weights e^(score - max), each has the sum of
// the weights and the weighted sum of V's rows. Before any key, max is the lowest finite float:
// minus infinity would make hidden keys NaN.
class SoftmaxStates {
 public:
  SoftmaxStates(float* data, int64_t dv) : data_(data), stride_(floats_per_query(dv)) {}

  static int64_t floats_per_query(int64_t dv) { return round_up(dv, kPadding) + kPadding; }

  int64_t stride() const { return stride_; }
  float* values(int64_t query) const { return data_ + query * stride_; }
  float& max(int64_t query) const { return values(query + 1)[-1]; }
  float& sum(int64_t query) const { return values(query + 1)[-2]; }

  SoftmaxStates from(int64_t query) const {
    SoftmaxStates rest = *this;
    rest.data_ = values(query);
    return rest;
  }

 private:
  static constexpr int64_t kPadding = 16;  // The widest vector.
  float* data_;
  int64_t stride_;
};

// A hidden key has weight zero, but zero times NaN is NaN. Kernels first run `fast`, which ignores
// that; a block whose result is not finite runs again `guarded`. Finite results are the same bits.
enum class HiddenValues : bool { fast, guarded };

struct BlockKernel {
  int64_t max_queries;     // In one block.
  int64_t query_step;      // Blocks start at multiples of this.
  int64_t min_split_keys;  // A shorter key range is not worth its merge.
  bool spans_heads;        // Whether a block may have several K/V heads.
  int64_t (*scratch_bytes)(const AttentionProblem&, int64_t queries);
  void (*run)(const Sequence&, const Block&, HiddenValues, SoftmaxStates, std::byte* scratch);
};

}  // namespace tilewright::cpu
