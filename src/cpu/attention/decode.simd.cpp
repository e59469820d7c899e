// Attention for few queries, bound by memory.
//
// Each row of K and V is read once, in place and in memory's own order, and converted in
// registers. The head dimension lies in the lanes for both products, and the keys for the softmax.

#include <cmath>

#include "core/workspace.hpp"
#include "cpu/attention/kernels.hpp"
#include "cpu/attention/scores.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/tile/strips.hpp"

TW_TARGET_BEGIN
namespace {

// At d = dv = 128, Q, the scores and the sums of this many queries take 24 KiB of the L1 cache.
constexpr int64_t kDecodeQueries = 16;
// A second strip in flight covers the TLB miss at the start of a page of the cache.
constexpr int kStripsAhead = 2;
// A core reads this many runs of memory side by side faster than it reads one.
constexpr int kRuns = 4;

struct DecodeBuffers {
  DecodeBuffers(const AttentionProblem& problem, int64_t queries, std::byte* scratch) {
    Carver carver(scratch);
    q.stride = round_up(problem.d, kLanes);
    q.data = carver.take<float>(queries * q.stride);
    scores = {carver.take<float>(queries * kKeyBlock), kKeyBlock};
    staged.stride = padded_stride(std::max(problem.d, problem.dv));
    staged.data = carver.take<float>(kStripRows * staged.stride);
    bytes = carver.used();
  }

  FloatRows q{};
  FloatRows scores{};
  FloatRows staged{};  // One strip of K or V, where it cannot be read in place.
  int64_t bytes;
};

// One block of keys within K or V.
struct KeyBlock {
  const Operand& operand;
  int64_t columns;
  int64_t offsets[kKeyBlock];
};

class Decode {
 public:
  Decode(const Sequence& sequence, const Block& block, HiddenValues hidden, SoftmaxStates states,
         std::byte* scratch)
      : sequence_(sequence),
        problem_(sequence.problem),
        block_(block),
        guarded_(hidden == HiddenValues::guarded),
        per_head_(block.queries.size()),
        count_(block.query_count()),
        states_(states),
        buffers_(problem_, count_, scratch) {}

  void run() {
    start();
    KeyBlock k{sequence_.k, problem_.d, {}};
    KeyBlock v{sequence_.v, problem_.dv, {}};
    const int64_t blocks = ceil_div(block_.keys.size(), kKeyBlock);
    if (blocks > 0) locate(k, block_.keys);
    for (int64_t index = 0; index < blocks; ++index) {
      const Range whole = piece(block_.keys, kKeyBlock, index);
      ScoreRules rules(sequence_, {queries_, size_t(count_)}, whole);
      const bool is_needed = !rules.all_hidden();
      const Range keys = rules.drop_hidden_tail();
      if (is_needed) {
        locate(v, keys);
        compute_scores(k, keys.size(), v);
        rules.apply_with_keys_in_lanes(buffers_.scores.data);
        for (int64_t query = 0; query < count_; ++query) compute_weights(query, keys.size());
      }
      if (index + 1 < blocks) locate(k, {whole.end, block_.keys.end});
      if (is_needed) add_weighted_values(v, keys.size(), k);
    }
  }

 private:
  void start() {
    const Operand& q = sequence_.q;
    for (int64_t head = 0; head < block_.kv_heads.size(); ++head) {
      sequence_.list_queries(block_.kv_heads.begin + head, block_.queries,
                             queries_ + head * per_head_);
    }
    int64_t offsets[kDecodeQueries];
    for (int64_t query = 0; query < count_; ++query) offsets[query] = q.offset(queries_[query]);
    load_rows({q.data, offsets, count_, problem_.d, q.column_stride, q.dtype}, buffers_.q.data,
              buffers_.q.stride);
    std::fill_n(states_.values(0), count_ * states_.stride(), 0.0F);
    for (int64_t query = 0; query < count_; ++query) states_.max(query) = kLowestFloat;
    for (int64_t key = 0; key < kStripRows; ++key) {
      staged_offsets_[key] = key * buffers_.staged.stride * int64_t{sizeof(float)};
    }
  }

  // Points `block` at the first keys of the range.
  void locate(KeyBlock& block, Range keys) const {
    keys = piece(keys, kKeyBlock, 0);
    sequence_.locate_keys(block.operand, keys, block.offsets);
    std::fill(block.offsets + keys.size(), block.offsets + round_up(keys.size(), kStripRows),
              block.offsets[keys.size() - 1]);
  }

  Strip strip_of(const KeyBlock& block, int64_t head, int64_t key) const {
    return {block.operand.row({block_.kv_heads.begin + head, 0}), block.offsets + key};
  }

  // Calls visit(work, first query, first key) on each strip, with the heads innermost. `next` is
  // the block that will be read after this one.
  template <class Visitor>
  TW_INLINE void for_each_strip(const KeyBlock& block, int64_t count, const KeyBlock& next,
                                Visitor visit) const {
    const int64_t heads = block_.kv_heads.size();
    if (heads == 1) return for_each_strip_of_one_head(block, count, next, visit);
    if (heads == problem_.kv_heads && count == kKeyBlock &&
        block.operand.head_stride < block.operand.row_stride) {
      return for_each_strip_of_all_heads(block, next, visit);
    }
    // The prefetches run some strips ahead, and into the next block.
    const KeyBlock* later = &block;
    int64_t later_key = 0;
    int64_t later_head = 0;
    const auto advance = [&] {
      if (++later_head < heads) return;
      later_head = 0;
      later_key += kStripRows;
      if (later == &next || later_key < count) return;
      later = &next;
      later_key = 0;
    };
    for (int i = 1; i < kStripsAhead; ++i) advance();
    for (int64_t key = 0; key < count; key += kStripRows) {
      for (int64_t head = 0; head < heads; ++head) {
        advance();
        const Strip ahead = strip_of(*later, later_head, later_key);
        StripWork work{strip_of(block, head, key), ahead, std::min(kStripRows, count - key),
                       block.columns, per_head_};
        visit(work, head * per_head_, key);
      }
    }
  }

  // With all heads side by side, the next kStripRows keys are one run of memory. Prefetching that
  // as a few runs, and not as a row for each key, is 15% faster.
  template <class Visitor>
  TW_INLINE void for_each_strip_of_all_heads(const KeyBlock& block, const KeyBlock& next,
                                             Visitor visit) const {
    constexpr int kKeysPerRun = kStripRows / kRuns;
    const int64_t heads = block_.kv_heads.size();
    int64_t offsets[kStripRows];
    for (int64_t key = 0; key < kKeyBlock; key += kStripRows) {
      const KeyBlock& later = key + kStripRows < kKeyBlock ? block : next;
      const int64_t* later_key = later.offsets + (key + kStripRows) % kKeyBlock;
      int64_t later_head = 0;
      for (int64_t head = 0; head < heads; ++head) {
        for (int step = 0; step < kKeysPerRun; ++step) {
          TW_UNROLL
          for (int run = 0; run < kRuns; ++run) {
            offsets[step * kRuns + run] =
                later_key[run * kKeysPerRun] + later_head * later.operand.head_stride;
          }
          if (++later_head < heads) continue;
          later_head = 0;
          ++later_key;
        }
        StripWork work{strip_of(block, head, key),
                       {strip_of(later, 0, 0).base, offsets},
                       kStripRows,
                       block.columns,
                       per_head_};
        visit(work, head * per_head_, key);
      }
    }
  }

  // One head is one run of memory, so the whole next block is prefetched as a few runs.
  template <class Visitor>
  TW_INLINE void for_each_strip_of_one_head(const KeyBlock& block, int64_t count,
                                            const KeyBlock& next, Visitor visit) const {
    const int64_t run_length = round_up(count, kStripRows) / kRuns;
    int64_t offsets[kStripRows];
    const Strip ahead{strip_of(next, 0, 0).base, offsets};
    for (int64_t key = 0; key < count; key += kStripRows) {
      TW_UNROLL
      for (int i = 0; i < kStripRows; ++i) {
        offsets[i] = next.offsets[i % kRuns * run_length + key / kRuns + i / kRuns];
      }
      StripWork work{strip_of(block, 0, key), ahead, std::min(kStripRows, count - key),
                     block.columns, per_head_};
      visit(work, 0, key);
    }
  }

  // Redirects the work to a float32 copy of its strip, unless it can be read in place. Returns the
  // dtype to read.
  DType stage(const Operand& operand, StripWork& work, bool always = false) const {
    const Rows rows{work.strip.base, work.strip.offsets,    kStripRows,
                    work.columns,    operand.column_stride, operand.dtype};
    if (rows.is_dense() && strips_can_read(operand.dtype) && !always) return operand.dtype;
    load_rows(rows, buffers_.staged.data, buffers_.staged.stride);
    work.ahead = work.strip = {reinterpret_cast<std::byte*>(buffers_.staged.data), staged_offsets_};
    return DType::f32;
  }

  void compute_scores(const KeyBlock& k, int64_t count, const KeyBlock& next) const {
    for_each_strip(k, count, next, [&](StripWork& work, int64_t query, int64_t key) {
      const DType dtype = stage(k.operand, work);
      dot_strip(dtype, work, buffers_.q.from(query), problem_.scale,
                buffers_.scores.from(query, key));
    });
  }

  // Turns one query's scores into weights, in place. A hidden key's weight is minus zero.
  void compute_weights(int64_t query, int64_t count) const {
    float* scores = buffers_.scores[query];
    const float old_max = states_.max(query);
    F32 largest = splat(old_max);
    for (int64_t key = 0; key < count; key += kLanes) largest = max(load(scores + key), largest);
    const float new_max = reduce_max(largest);
    F32 sum{};
    for (int64_t key = 0; key < count; key += kLanes) {
      const F32 score = load(scores + key);
      const F32 weight = exp_nonpositive(score - new_max);
      sum += weight;
      store(scores + key, score == -kInfinity ? splat(-0.0F) : weight);
    }
    if (new_max != old_max && states_.sum(query) != 0) {
      const F32 factor = exp_nonpositive(splat(old_max - new_max));
      float* values = states_.values(query);
      for (int64_t at = 0; at < problem_.dv; at += kLanes) {
        store(values + at, load(values + at) * factor);
      }
      states_.sum(query) *= factor[0];
    }
    states_.max(query) = new_max;
    states_.sum(query) += reduce_sum(sum);
  }

  void add_weighted_values(const KeyBlock& v, int64_t count, const KeyBlock& next) const {
    const FloatRows sums{states_.values(0), states_.stride()};
    for_each_strip(v, count, next, [&](StripWork& work, int64_t first, int64_t key) {
      if (!guarded_) {
        const DType dtype = stage(v.operand, work);
        return weigh_strip(dtype, work, buffers_.scores.from(first, key), sums.from(first));
      }
      for (int64_t query = first; query < first + per_head_; ++query) {
        weigh_visible(v.operand, work, buffers_.scores.from(query, key), sums.from(query));
      }
    });
  }

  // For one query, with the rows that it does not see replaced by zeros.
  void weigh_visible(const Operand& v, StripWork work, FloatRows weights, FloatRows sums) const {
    stage(v, work, /*always=*/true);
    for (int64_t key = 0; key < work.keys; ++key) {
      if (std::signbit(weights[0][key])) std::fill_n(buffers_.staged[key], work.columns, 0.0F);
    }
    work.queries = 1;
    weigh_strip(DType::f32, work, weights, sums);
  }

  const Sequence& sequence_;
  const AttentionProblem& problem_;
  const Block& block_;
  bool guarded_;
  int64_t per_head_;
  int64_t count_;
  SoftmaxStates states_;
  DecodeBuffers buffers_;
  Query queries_[kDecodeQueries];
  int64_t staged_offsets_[kStripRows];
};

int64_t decode_scratch_bytes(const AttentionProblem& problem, int64_t queries) {
  return DecodeBuffers(problem, queries, nullptr).bytes;
}

void run_decode(const Sequence& sequence, const Block& block, HiddenValues hidden,
                SoftmaxStates states, std::byte* scratch) {
  Decode(sequence, block, hidden, states, scratch).run();
}

}  // namespace

const BlockKernel kDecodeKernel{.max_queries = kDecodeQueries,
                                .query_step = 1,
                                .min_split_keys = 256,
                                .spans_heads = true,
                                .scratch_bytes = decode_scratch_bytes,
                                .run = run_decode};

TW_TARGET_END
