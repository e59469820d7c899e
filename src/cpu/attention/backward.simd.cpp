// The gradients of one block of queries, with the weights recomputed from the log-sum-exp:
//
//   P = e^(scores - lse)    dS = P · (V·dOᵀ - delta)    delta = dO·O - dlse, for each query
//   dQᵀ = scale·Kᵀ·dS       dK = scale·dS·Q             dV = P·dO
//
// As in the prefill kernel, P and dS have a row for each key, with the queries in the lanes.

#include "cpu/attention/backward.hpp"

#include <cmath>

#include "core/workspace.hpp"
#include "cpu/attention/scores.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/tile/product.hpp"

TW_TARGET_BEGIN
namespace {

constexpr int64_t kQueries = kBackwardQueries;
static_assert(kQueries % kTileWidth == 0);

// Beyond this, float32 drops so much of the log-sum-exp that the weights would not sum to 1.
constexpr float kLargestUsefulLse = 256;

// Q or dO, both ways round.
struct QueryRows {
  QueryRows() = default;
  QueryRows(Carver& carver, int64_t length)
      : columns(length),
        stride(padded_stride(length)),
        rows(carver.take<float>(kQueries * stride)),
        tiles(carver.take<float>(kQueries * stride)) {}

  float* tile(int64_t first_query) const { return tiles + first_query * stride; }

  int64_t columns = 0;
  int64_t stride = 0;
  float* rows = nullptr;   // [query][stride]
  float* tiles = nullptr;  // [tile][stride][kTileWidth]
};

struct BackwardBuffers {
  BackwardBuffers(const AttentionProblem& problem, std::byte* scratch) {
    Carver carver(scratch);
    q = QueryRows(carver, problem.d);
    grad_out = QueryRows(carver, problem.dv);
    grad_q = carver.take<float>(kQueries * q.stride);
    k = carver.take<float>(kKeyBlock * q.stride);
    v = carver.take<float>(kKeyBlock * std::max(q.stride, grad_out.stride));
    scores = carver.take<float>(kKeyBlock * kTileWidth);
    slopes = carver.take<float>(kKeyBlock * kQueries);
    weights = carver.take<float>(kKeyBlock * kQueries);
    grad_scores = carver.take<float>(kKeyBlock * kQueries);
    states = carver.take<float>(kQueries * SoftmaxStates::floats_per_query(problem.dv));
    forward = carver.take<std::byte>(kPrefillKernel.scratch_bytes(problem, kQueries));
    bytes = carver.used();
  }

  QueryRows q, grad_out;
  float* grad_q;       // Laid out like q.tiles.
  float* k;            // [key][q.stride]
  float* v;            // [key][grad_out.stride]; also holds results on their way out.
  float* scores;       // [key][kTileWidth]
  float* slopes;       // [key][kQueries]; softcap's derivative.
  float* weights;      // [key][kQueries]
  float* grad_scores;  // [key][kQueries]
  float* states;
  std::byte* forward;
  int64_t bytes;
};

// A hidden key's dS is zero, and must stay so when it is multiplied. A visible NaN is in dS by now.
void zero_non_finite(float* values, int64_t rows, int64_t columns, int64_t stride) {
  for (float* row = values; row < values + rows * stride; row += stride) {
    for (int64_t at = 0; at < columns; at += kLanes) {
      const F32 value = load(row + at);
      store(row + at, magnitude_of(value) < kInfinity ? value : F32{});
    }
  }
}

void add_row(const float* values, float factor, int64_t count, std::byte* row, DType dtype) {
  visit_narrow_float(dtype, [=]<class T>() {
    T* totals = reinterpret_cast<T*>(row);
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) {
      store(totals + at, load(totals + at) + load(values + at) * factor);
    }
    for (; at < count; ++at) totals[at] = T(static_cast<float>(totals[at]) + values[at] * factor);
  });
}

class Backward {
 public:
  Backward(const AttentionBackwardProblem& problem, const BackwardBlock& block, std::byte* scratch)
      : whole_(problem),
        problem_(problem.forward),
        gradients_(problem.gradients),
        sequence_(problem_, block.entry),
        block_(block),
        count_(block.queries.size()),
        buffers_(problem_, scratch) {}

  void run() {
    sequence_.list_queries(block_.kv_head, block_.queries, queries_);
    const Range seen = keys_seen({0, count_});
    bool started = false;
    for (int64_t index = block_.phase; index * kKeyBlock < seen.end; index += block_.period) {
      const Range keys = intersect(seen, piece({0, sequence_.keys}, kKeyBlock, index));
      if (keys.empty()) continue;
      if (!std::exchange(started, true)) start();
      add_gradients(keys);
    }
    if (started && gradients_.q) store_grad_q(sequence_.in_rows(*gradients_.q));
    if (!gradients_.sinks) return;
    if (!started) start();
    add_grad_sinks(sequence_.padded(gradients_.sinks));
  }

 private:
  Range keys_seen(Range some) const {
    return sequence_.keys_seen(queries_[some.begin].row, queries_[some.end - 1].row);
  }

  void load_query_rows(const Operand& operand, Range some, int64_t columns, float* rows,
                       int64_t stride) const {
    int64_t offsets[kQueries];
    for (int64_t i = 0; i < some.size(); ++i) offsets[i] = operand.offset(queries_[some.begin + i]);
    load_rows({operand.data, offsets, some.size(), columns, operand.column_stride, operand.dtype},
              rows, stride);
  }

  void load_both_ways(const Operand& operand, const QueryRows& to) const {
    load_query_rows(operand, {0, count_}, to.columns, to.rows, to.stride);
    clear_rows(to.rows, to.stride, {count_, round_up(count_, kLanes)});
    for (int64_t first = 0; first < count_; first += kTileWidth) {
      transpose_tile(to.rows + first * to.stride, to.stride,
                     std::min<int64_t>(kTileWidth, count_ - first), to.columns, to.tile(first),
                     kTileWidth);
    }
  }

  void start() {
    const QueryRows& q = buffers_.q;
    load_both_ways(sequence_.q, q);
    zero_non_finite(q.rows, count_, q.columns, q.stride);
    load_both_ways(sequence_.in_rows(whole_.grad_out), buffers_.grad_out);
    std::fill_n(buffers_.grad_q, round_up(count_, kTileWidth) * q.stride, 0.0F);
    compute_deltas();
    bool is_lse_useful = true;
    for (int64_t i = 0; i < count_; ++i) {
      shifts_[i] = sequence_.lse.number(queries_[i]);
      factors_[i] = 1;
      is_lse_useful &= !std::isfinite(shifts_[i]) || std::abs(shifts_[i]) <= kLargestUsefulLse;
    }
    // The decode kernel's scores are rounded otherwise, so its weights do not quite sum to 1 here.
    const bool repeats = !is_lse_useful || sequence_.query_count() <= kMostDecodeQueries;
    const bool is_whole = repeats && repeat_softmax();
    is_balanced_ = is_whole && sequence_.keys <= kKeyBlock && sequence_.out.dtype == DType::f32 &&
                   !sequence_.sinks && !whole_.grad_lse;
  }

  // They are summed in the order of V·dOᵀ. Where one key has all the weight, the two then cancel.
  void compute_deltas() {
    const QueryRows& grad_out = buffers_.grad_out;
    const Operand grad_lse = whole_.grad_lse ? sequence_.in_rows(*whole_.grad_lse) : Operand{};
    for (int64_t first = 0; first < count_; first += kLanes) {
      const Range some = intersect({0, count_}, {first, first + kLanes});
      load_query_rows(sequence_.out, some, problem_.dv, buffers_.v, grad_out.stride);
      const float* grads = grad_out.tile(round_down(first, kTileWidth)) + first % kTileWidth;
      F32 sum{};
      for (int64_t at = 0; at < problem_.dv; at += kLanes) {
        const int64_t columns = std::min<int64_t>(kLanes, problem_.dv - at);
        float turned[kLanes][kLanes];
        transpose_tile(buffers_.v + at, grad_out.stride, some.size(), columns, turned[0], kLanes);
        for (int64_t i = 0; i < columns; ++i)
          sum = fma(load(turned[i]), load(grads + (at + i) * kTileWidth), sum);
      }
      for (int64_t i = some.begin; i < some.end; ++i)
        deltas_[i] = sum[i - first] - (grad_lse ? grad_lse.number(queries_[i]) : 0);
    }
  }

  // Finds each query's largest score and sum of weights, from the same scores as here. Returns
  // whether these keys have all the weight.
  bool repeat_softmax() {
    bool is_whole = true;
    const SoftmaxStates states(buffers_.states, problem_.dv);
    const Block block{{block_.kv_head, block_.kv_head + 1}, block_.queries, {0, sequence_.keys}};
    kPrefillKernel.run(sequence_, block, HiddenValues::fast, states, buffers_.forward);
    for (int64_t i = 0; i < count_; ++i) {
      const float sink = sequence_.sinks ? sequence_.sinks.number(queries_[i]) : -kInfinity;
      const float largest = std::max(states.max(i), sink);
      const float sum =
          states.sum(i) * std::exp(states.max(i) - largest) + std::exp(sink - largest);
      // A log-sum-exp that is off by more than rounding was merged with that of other keys.
      const float given = std::abs(shifts_[i]);
      const float gap = std::abs(shifts_[i] - largest - std::log(sum));
      if (given <= kLargestUsefulLse && gap > 0x1p-20F * given) {
        is_whole = false;
        continue;
      }
      shifts_[i] = largest;
      factors_[i] = sum == 0 ? 0 : 1 / sum;
    }
    return is_whole;
  }

  void load_key_rows(const Operand& operand, Range keys, int64_t columns, float* rows,
                     int64_t stride) const {
    int64_t offsets[kKeyBlock];
    load_rows(key_rows(sequence_, operand, block_.kv_head, keys, columns, offsets), rows, stride);
    clear_rows(rows, stride, {keys.size(), round_up(keys.size(), kMaxTileHeight)});
  }

  void add_gradients(Range keys) {
    const QueryRows& q = buffers_.q;
    const QueryRows& grad_out = buffers_.grad_out;
    const int64_t padded = round_up(keys.size(), kMaxTileHeight);
    Range active{0, 0};  // From the first query that sees one of these keys to the last.
    for (int64_t first = 0; first < count_; first += kTileWidth) {
      const Range tile = intersect({0, count_}, {first, first + kTileWidth});
      const Range seen = intersect(keys, keys_seen(tile));
      if (seen.empty()) continue;
      const ScoreRules rules(sequence_, {queries_ + first, size_t(tile.size())},
                             {keys.begin, seen.end});
      if (rules.all_hidden()) continue;
      if (active.empty()) {
        load_key_rows(sequence_.k, keys, q.columns, buffers_.k, q.stride);
        load_key_rows(sequence_.v, keys, grad_out.columns, buffers_.v, grad_out.stride);
        active = {first, first};
      }
      const int64_t computed = round_up(seen.end - keys.begin, kMaxTileHeight);
      clear_scores({0, padded}, {active.end, first});
      compute_grad_scores(tile, rules, computed);
      clear_scores({computed, padded}, {first, first + kTileWidth});
      active.end = tile.end;
    }
    if (active.empty()) return;

    for (const auto& bias : gradients_.biases) {
      if (bias) add_grad_bias(sequence_.padded(bias), active, keys);
    }
    if (problem_.softcap != 0) apply_slopes(active, padded);
    if (gradients_.q) {
      zero_non_finite(buffers_.k, keys.size(), q.columns, q.stride);
      for (int64_t first = active.begin; first < active.end; first += kTileWidth) {
        const int64_t seen = keys_seen(intersect(active, {first, first + kTileWidth})).end;
        add_product(
            {buffers_.k, 1, q.stride}, {buffers_.grad_scores + first, kQueries},
            {buffers_.grad_q + first * q.stride, kTileWidth},
            {round_up(q.columns, kMaxTileHeight), std::min<int64_t>(kTileWidth, active.end - first),
             std::min(seen, keys.end) - keys.begin});
      }
    }
    if (gradients_.k) {
      add_to_keys(*gradients_.k, keys, buffers_.grad_scores, q, active, problem_.scale);
    }
    if (gradients_.v) add_to_keys(*gradients_.v, keys, buffers_.weights, grad_out, active, 1);
  }

  void clear_scores(Range keys, Range queries) const {
    for (int64_t key = keys.begin; key < keys.end && !queries.empty(); ++key) {
      std::fill_n(buffers_.weights + key * kQueries + queries.begin, queries.size(), 0.0F);
      std::fill_n(buffers_.grad_scores + key * kQueries + queries.begin, queries.size(), 0.0F);
    }
  }

  // P and dS of one tile of queries, for the first `count` keys.
  void compute_grad_scores(Range tile, const ScoreRules& rules, int64_t count) const {
    const BackwardBuffers in = buffers_;
    store_product({in.k, in.q.stride, 1}, {in.q.tile(tile.begin), kTileWidth},
                  {in.scores, kTileWidth}, {count, tile.size(), problem_.d}, problem_.scale);
    if (problem_.softcap != 0) compute_slopes(tile, count);
    rules.apply_with_queries_in_lanes(in.scores);
    store_product({in.v, in.grad_out.stride, 1}, {in.grad_out.tile(tile.begin), kTileWidth},
                  {in.grad_scores + tile.begin, kQueries}, {count, tile.size(), problem_.dv}, 1);
    for (int64_t lane = tile.begin; lane < tile.end; lane += kLanes) {
      const F32 shift = load(shifts_ + lane);
      const F32 factor = load(factors_ + lane);
      const F32 delta = load(deltas_ + lane);
      for (int64_t key = 0; key < count; ++key) {
        const F32 score = load(in.scores + key * kTileWidth + lane - tile.begin);
        const I32 is_hidden = score == -kInfinity;
        const F32 weight = exp_nonpositive(score - shift) * factor;
        float* grad = in.grad_scores + key * kQueries + lane;
        store(in.weights + key * kQueries + lane, is_hidden ? F32{} : weight);
        store(grad, is_hidden ? F32{} : weight * (load(grad) - delta));
      }
      if (is_balanced_) balance(in.weights + lane, in.grad_scores + lane, count);
    }
  }

  // What a query's dS sum to is the rounding error of its delta, which is taken out here.
  static void balance(const float* weights, float* grads, int64_t count) {
    F32 error{};
    for (int64_t key = 0; key < count; ++key) error += load(grads + key * kQueries);
    for (int64_t at = 0; at < count * kQueries; at += kQueries) {
      const F32 weight = load(weights + at);
      store(grads + at, weight == 0 ? load(grads + at) : fma(-weight, error, load(grads + at)));
    }
  }

  void compute_slopes(Range tile, int64_t count) const {
    for (int64_t key = 0; key < count; ++key) {
      for (int64_t lane = 0; lane < tile.size(); lane += kLanes) {
        const F32 capped =
            tanh(load(buffers_.scores + key * kTileWidth + lane) * (1 / problem_.softcap));
        store(buffers_.slopes + key * kQueries + tile.begin + lane, 1 - capped * capped);
      }
    }
  }

  void apply_slopes(Range queries, int64_t count) const {
    for (int64_t key = 0; key < count; ++key) {
      for (int64_t at = key * kQueries + queries.begin; at < key * kQueries + queries.end;
           at += kLanes) {
        const F32 grad = load(buffers_.grad_scores + at);
        store(buffers_.grad_scores + at, grad == 0 ? grad : grad * load(buffers_.slopes + at));
      }
    }
  }

  void add_grad_bias(const Operand& totals, Range queries, Range keys) const {
    float rows[kLanes][kKeyBlock];
    for (int64_t first = queries.begin; first < queries.end; first += kLanes) {
      transpose_tile(buffers_.grad_scores + first, kQueries, keys.size(), kLanes, rows[0],
                     kKeyBlock);
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, queries.end - first); ++i) {
        std::byte* row = totals.row(queries_[first + i]) + keys.begin * totals.column_stride;
        if (totals.column_stride == 0) {
          for (int64_t key = 1; key < keys.size(); ++key) rows[i][0] += rows[i][key];
        }
        add_row(rows[i], 1, totals.column_stride == 0 ? 1 : keys.size(), row, totals.dtype);
      }
    }
  }

  // gradient[key] += factor · Σ scores[key][query] · rows[query]
  void add_to_keys(const TensorView& gradient, Range keys, const float* scores,
                   const QueryRows& rows, Range queries, float factor) const {
    store_product({scores + queries.begin, kQueries, 1},
                  {rows.rows + queries.begin * rows.stride, rows.stride}, {buffers_.v, rows.stride},
                  {round_up(keys.size(), kMaxTileHeight), rows.columns, queries.size()}, factor);
    const Operand totals = sequence_.in_keys(gradient);
    int64_t offsets[kKeyBlock];
    sequence_.locate_keys(totals, keys, offsets);
    for (int64_t key = 0; key < keys.size(); ++key) {
      add_row(buffers_.v + key * rows.stride, 1, rows.columns,
              totals.row({block_.kv_head, 0}) + offsets[key], totals.dtype);
    }
  }

  void store_grad_q(const Operand& totals) const {
    const int64_t stride = buffers_.q.stride;
    for (int64_t first = 0; first < count_; first += kTileWidth) {
      const int64_t count = std::min<int64_t>(kTileWidth, count_ - first);
      transpose_tile(buffers_.grad_q + first * stride, kTileWidth, problem_.d, count, buffers_.k,
                     stride);
      for (int64_t i = 0; i < count; ++i) {
        add_row(buffers_.k + i * stride, problem_.scale, problem_.d,
                totals.row(queries_[first + i]), totals.dtype);
      }
    }
  }

  void add_grad_sinks(const Operand& totals) const {
    for (int64_t i = 0; i < count_; ++i) {
      const float sink = sequence_.sinks.number(queries_[i]);
      if (sink == -kInfinity) continue;
      const float weight = std::exp(sink - shifts_[i]) * factors_[i];
      add_row(&weight, -deltas_[i], 1, totals.row(queries_[i]), totals.dtype);
    }
  }

  const AttentionBackwardProblem& whole_;
  const AttentionProblem& problem_;
  const AttentionGradients& gradients_;
  Sequence sequence_;
  const BackwardBlock& block_;
  int64_t count_;
  BackwardBuffers buffers_;
  Query queries_[kQueries];
  // A weight is e^(score - shift) · factor.
  float shifts_[kQueries] = {};
  float factors_[kQueries] = {};
  float deltas_[kQueries] = {};
  bool is_balanced_ = false;  // Each query's dS lie in one block of keys, and sum to zero.
};

}  // namespace

int64_t backward_scratch_bytes(const AttentionProblem& problem) {
  return BackwardBuffers(problem, nullptr).bytes;
}

void add_block_gradients(const AttentionBackwardProblem& problem, const BackwardBlock& block,
                         std::byte* scratch) {
  Backward(problem, block, scratch).run();
}

TW_TARGET_END
