// Attention on the tensor cores. Each warp takes 16 queries. V is fetched while Q·Kᵀ is computed,
// and the next K while P·V is.
//
// Of a 16×8 product, a lane holds rows lane/4 and lane/4 + 8, at columns 2·(lane%4) and the next.

#include "cuda/attention/kernels.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace tilewright::cuda {
namespace {

constexpr int kWarpQueries = kPrefillQueries / kAttentionWarps;
static_assert(kWarpQueries == 16);

// Zero times a hidden NaN is NaN, and the tensor cores cannot skip it. So a warp computes a query
// whose sums are not finite again, key by key.
TW_OUT_OF_LINE void redo_query(const AttentionJob& job, const Block& block, int number,
                               Softmax softmax, float* sums) {
  const int lane = lane_number();
  const Query query = block.query(number);
  const KeyRange seen = block.keys_seen(job, query.row);
  const Address q = row_of(job.q, block.q, query);
  for (int column = lane; column < job.dv; column += kWarp) sums[column] = 0;
  for (int key = block.own_keys.begin; key < block.own_keys.end; ++key) {
    const Address k = block.key_row(job, job.k, block.k, key);
    const Address v = block.key_row(job, job.v, block.v, key);
    if (key < seen.begin || key >= seen.end || k == 0) continue;
    float product = 0;
    for (int column = lane; column < job.d; column += kWarp) {
      product += load_float(q, job.q.column_stride, column, job.q.dtype) *
                 load_float(k, job.k.column_stride, column, job.k.dtype);
    }
    const float score = adjust_score(job, block, number, key, sum_lanes(product) * job.scale);
    for (int column = lane; column < job.dv && score != -kInfinity; column += kWarp) {
      sums[column] +=
          softmax.weight_of(score) * load_float(v, job.v.column_stride, column, job.v.dtype);
    }
  }
}

// Head sizes are padded with zeros to Width.
template <class Half, int Width>
class Prefill {
 public:
  static constexpr int kKeys = Width <= 128 ? 64 : 32;

  struct Tiles {
    SharedTile<kPrefillQueries, Width> q;
    SharedTile<kKeys, Width> k, v;
  };
  // In place of the tiles, once they are done with.
  struct Results {
    float sums[kPrefillQueries][Width + 8];
    Softmax softmaxes[kPrefillQueries];
  };
  // After the tiles, if the job has any.
  using Addends = float[kPrefillQueries][kKeys + 8];

  static int64_t shared_bytes(const AttentionJob& job) {
    return kBlockBytes +
           std::max(sizeof(Tiles) + (job.has_addends != 0 ? sizeof(Addends) : 0), sizeof(Results));
  }

  TW_DEVICE Prefill(const AttentionJob& job, const Block& block)
      : job_(job), block_(block), tiles_(*reinterpret_cast<Tiles*>(shared_after_block())) {}

  TW_DEVICE void run() {
    const KeyRange keys = block_.own_keys;
    const bool has_queries = first_query() < block_.queries;
    tiles_.q.template load<kAttentionThreads>(job_.q, job_.d, [&](int number) {
      return number < block_.queries ? row_of(job_.q, block_.q, block_.query(number)) : 0;
    });
    if (keys.begin < keys.end) load_keys(tiles_.k, job_.k, block_.k, job_.d, keys.begin);
    TW_UNROLL
    for (int half = 0; half < 2; ++half) {
      seen_[half] = block_.keys_seen(job_, block_.query(own_query(half)).row);
      if (seen_[half].end > keys.end) seen_[half].end = keys.end;
    }
    for (int first = keys.begin; first < keys.end; first += kKeys) {
      float scores[kKeys / 8][4] = {};
      wait_for_tiles();
      load_keys(tiles_.v, job_.v, block_.v, job_.dv, first);
      if (has_queries) multiply_keys(scores);
      wait_for_tiles();
      if (first + kKeys < keys.end) load_keys(tiles_.k, job_.k, block_.k, job_.d, first + kKeys);
      if (!has_queries) continue;
      apply_rules(scores, first);
      compute_weights(scores);
      add_weighted_values(scores);
    }
    wait_for_tiles();
    finish();
  }

 private:
  using Scores = float[kKeys / 8][4];

  TW_DEVICE static int first_query() { return warp_number() * kWarpQueries; }
  TW_DEVICE static int own_query(int half) { return first_query() + lane_number() / 4 + 8 * half; }
  TW_DEVICE static int own_column(int tile, int place) {
    return 8 * tile + 2 * (lane_number() % 4) + place % 2;
  }

  TW_DEVICE static void wait_for_tiles() {
    wait_for_copies();
    __syncthreads();
  }

  template <class Change>
  TW_DEVICE static void change_scores(Scores& scores, Change change) {
    TW_UNROLL
    for (int i = 0; i < kKeys / 2; ++i) {
      float& score = scores[i / 4][i % 4];
      score = change(score, i % 4 / 2, own_column(i / 4, i));
    }
  }

  TW_DEVICE void load_keys(SharedTile<kKeys, Width>& tile, const Operand& operand, Address start,
                           int columns, int first) const {
    const int count = block_.own_keys.end - first;
    tile.template load<kAttentionThreads>(operand, columns, [&](int key) {
      return key < count ? block_.key_row(job_, operand, start, first + key) : 0;
    });
  }

  TW_DEVICE void multiply_keys(Scores& scores) const {
    TW_UNROLL
    for (int column = 0; column < Width; column += 16) {
      if (column >= job_.d) break;
      uint32_t q[4];
      tiles_.q.read_left(q, first_query(), column);
      TW_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t k[4];
        tiles_.k.read_right_transposed(k, key, column);
        multiply_add<Half>(scores[key / 8], q, k[0], k[1]);
        multiply_add<Half>(scores[key / 8 + 1], q, k[2], k[3]);
      }
    }
  }

  // The warp reads its addends row by row, so that the loads are coalesced.
  TW_DEVICE void add_addends(Scores& scores, int first) const {
    auto& addends = *reinterpret_cast<Addends*>(&tiles_ + 1);
    TW_ROLLED
    for (int i = lane_number(); i < kWarpQueries * kKeys; i += kWarp) {
      const int number = first_query() + i / kKeys;
      const int key = first + i % kKeys;
      const bool exists = number < block_.queries && key < block_.own_keys.end;
      addends[number][i % kKeys] = exists ? addend_of(job_, block_, block_.query(number), key) : 0;
    }
    __syncwarp();
    change_scores(scores, [&](float score, int half, int key) {
      return with_addend(score, addends[own_query(half)][key]);
    });
  }

  TW_DEVICE void apply_rules(Scores& scores, int first) const {
    change_scores(scores, [&](float score, int, int) { return score * job_.scale; });
    if (job_.softcap != 0)
      change_scores(scores, [&](float score, int, int) { return soft_cap(score, job_.softcap); });
    if (job_.has_addends != 0) add_addends(scores, first);
    // The later row never sees earlier keys.
    if (seen_[1].begin <= first && first + kKeys <= seen_[0].end) return;
    change_scores(scores, [&](float score, int half, int key) {
      return first + key >= seen_[half].begin && first + key < seen_[half].end ? score : -kInfinity;
    });
  }

  // Turns the scores into weights, in place. A lane sums its own; the rest is left to finish().
  TW_DEVICE void compute_weights(Scores& scores) {
    TW_UNROLL
    for (int half = 0; half < 2; ++half) {
      float largest = kLowestFloat;
      TW_UNROLL
      for (const auto& tile : scores)
        largest = fmaxf(largest, fmaxf(tile[2 * half], tile[2 * half + 1]));
      const float factor = softmaxes_[half].raise_to(max_lanes(largest, 4));
      TW_UNROLL
      for (auto& tile : sums_) {
        tile[2 * half] *= factor;
        tile[2 * half + 1] *= factor;
      }
    }
    change_scores(scores, [&](float score, int half, int) {
      const float weight = softmaxes_[half].weight_of(score);
      softmaxes_[half].sum += weight;
      return weight;
    });
  }

  TW_DEVICE void add_weighted_values(const Scores& weights) {
    uint32_t p[kKeys / 16][4];
    TW_UNROLL
    for (int i = 0; i < kKeys / 4; ++i) {
      p[i / 4][i % 4] = pack_pair<Half>(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
    }
    TW_UNROLL
    for (int column = 0; column < Width; column += 16) {
      if (column >= job_.dv) break;
      TW_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t v[4];
        tiles_.v.read_right(v, key, column);
        multiply_add<Half>(sums_[column / 8], p[key / 16], v[0], v[1]);
        multiply_add<Half>(sums_[column / 8 + 1], p[key / 16], v[2], v[3]);
      }
    }
  }

  TW_DEVICE void finish() {
    auto& results = *reinterpret_cast<Results*>(&tiles_);
    TW_UNROLL
    for (int half = 0; half < 2; ++half) {
      softmaxes_[half].sum = sum_lanes(softmaxes_[half].sum, 4);
      if (lane_number() % 4 == 0) results.softmaxes[own_query(half)] = softmaxes_[half];
    }
    TW_UNROLL
    for (int i = 0; i < Width / 2; ++i) {
      results.sums[own_query(i % 4 / 2)][own_column(i / 4, i)] = sums_[i / 4][i % 4];
    }
    __syncwarp();
    TW_ROLLED
    for (int number = first_query();
         number < first_query() + kWarpQueries && number < block_.queries; ++number) {
      float* sums = results.sums[number];
      if (job_.may_hide_keys != 0) {
        bool is_finite = true;
        for (int column = lane_number(); column < job_.dv; column += kWarp)
          is_finite &= fabsf(sums[column]) < kInfinity;
        if (__any_sync(kAllLanes, !is_finite) != 0)
          redo_query(job_, block_, number, results.softmaxes[number], sums);
      }
      finish_query(job_, block_, number, results.softmaxes[number],
                   [sums](int column) { return sums[column]; });
    }
  }

  const AttentionJob& job_;
  const Block& block_;
  Tiles& tiles_;
  // For this lane's two queries.
  KeyRange seen_[2];
  Softmax softmaxes_[2];
  float sums_[Width / 8][4] = {};
};

template <class Half, int Width>
__global__ void __launch_bounds__(kAttentionThreads, 2)
    prefill_kernel(const __grid_constant__ AttentionJob job) {
  const Block& block = start_block(job, Prefill<Half, Width>::kKeys);
  if (block.queries > 0) Prefill<Half, Width>(job, block).run();
}

template <class Half, int Width = 64>
void start(const Queue& queue, const AttentionJob& job) {
  if constexpr (Width < 256) {
    if (std::max(job.d, job.dv) > Width) return start<Half, 2 * Width>(queue, job);
  }
  queue.start(prefill_kernel<Half, Width>,
              {job.blocks(), kAttentionThreads, Prefill<Half, Width>::shared_bytes(job)}, job);
}

}  // namespace

void launch_prefill(const Queue& queue, const AttentionJob& job) {
  static_cast<DType>(job.q.dtype) == DType::f16 ? start<Float16>(queue, job)
                                                : start<BFloat16>(queue, job);
}

}  // namespace tilewright::cuda
