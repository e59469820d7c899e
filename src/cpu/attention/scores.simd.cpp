#include "cpu/attention/scores.hpp"

#include "cpu/simd/math.hpp"

TW_TARGET_BEGIN
namespace {

TW_INLINE F32 soft_cap(F32 score, float cap) { return tanh(score * (1 / cap)) * cap; }
TW_INLINE F32 hide_unless(I32 visible, F32 score) { return visible ? score : splat(-kInfinity); }

// Minus infinity on either side hides the key, even beside NaN. So it makes no difference whether
// a block was skipped or computed.
TW_INLINE F32 add_bias(F32 score, F32 bias) {
  return hide_unless((bias != -kInfinity) & (score != -kInfinity), score + bias);
}

// Calls change(key, scores) on one vector of queries for each of `count` keys.
template <class Change>
TW_INLINE void change_keys(float* scores, int64_t count, Change change) {
  for (int64_t key = 0; key < count; ++key, scores += kTileWidth) {
    store(scores, change(key, load(scores)));
  }
}

// Calls change(first key, scores) on each vector of one query's `count` keys.
template <class Change>
TW_INLINE void change_row(float* scores, int64_t count, Change change) {
  for (int64_t key = 0; key < count; key += kLanes) {
    store(scores + key, change(key, load(scores + key)));
  }
}

// scores[key] = combine(scores[key], column `key` of kLanes dense rows), in whole vectors of keys.
template <class T, class Combine>
void combine_squares(const Rows rows, float* scores, Combine combine) {
  for (int64_t key = 0; key < rows.columns; key += kLanes) {
    F32 square[kLanes];
    TW_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      square[lane] = load(reinterpret_cast<const T*>(rows.base + rows.offsets[lane]) + key);
    }
    transpose(square);
    TW_UNROLL
    for (int i = 0; i < kLanes; ++i, scores += kTileWidth) {
      store(scores, combine(load(scores), square[i]));
    }
  }
}

}  // namespace

ScoreRules::ScoreRules(const Sequence& sequence, std::span<const Query> queries, Range keys)
    : sequence_(sequence),
      queries_(queries),
      keys_(keys),
      mask_(scan_keys(sequence.mask, queries, keys)),
      biases_{scan_keys(sequence.biases[0], queries, keys),
              scan_keys(sequence.biases[1], queries, keys)} {}

Range ScoreRules::drop_hidden_tail() {
  const auto trim = [&](Visible visible, const Operand& operand) {
    if (visible == Visible::some) keys_.end = end_of_visible_keys(operand, queries_, keys_);
  };
  trim(mask_, sequence_.mask);
  trim(biases_[0], sequence_.biases[0]);
  trim(biases_[1], sequence_.biases[1]);
  return keys_;
}

Rows ScoreRules::rows_of(const Operand& operand, std::span<const Query> queries,
                         int64_t* offsets) const {
  for (std::size_t i = 0; i < queries.size(); ++i) offsets[i] = operand.offset(queries[i]);
  return {operand.data + keys_.begin * operand.column_stride,
          offsets,
          std::ssize(queries),
          keys_.size(),
          operand.column_stride,
          operand.dtype};
}

// Counted from the first of these keys.
Range ScoreRules::keys_seen(Query query) const {
  const Range seen = sequence_.keys_seen(query.row);
  return {std::clamp<int64_t>(seen.begin - keys_.begin, 0, keys_.size()),
          std::clamp<int64_t>(seen.end - keys_.begin, 0, keys_.size())};
}

void ScoreRules::apply_with_keys_in_lanes(float* scores) const {
  const int64_t count = keys_.size();
  const float cap = sequence_.problem.softcap;
  const auto key_numbers = [](int64_t key) { return lane_numbers() + static_cast<float>(key); };
  for (const Query& query : queries_) {
    float row[kKeyBlock];
    int64_t offset = 0;
    if (cap != 0) change_row(scores, count, [&](int64_t, F32 s) { return soft_cap(s, cap); });
    for (const int i : {0, 1}) {
      if (biases_[i] == Visible::all) continue;
      load_rows(rows_of(sequence_.biases[i], {&query, 1}, &offset), row, 0);
      change_row(scores, count, [&](int64_t key, F32 s) { return add_bias(s, load(row + key)); });
    }
    if (sequence_.alibi_slopes) {
      const float slope = sequence_.alibi_slopes.number(query);
      const auto position = static_cast<float>(sequence_.position(query.row) - keys_.begin);
      change_row(scores, count, [&](int64_t key, F32 s) {
        return s - slope * magnitude_of(position - key_numbers(key));
      });
    }
    if (mask_ != Visible::all) {
      load_rows(rows_of(sequence_.mask, {&query, 1}, &offset), row, 0);
      change_row(scores, count,
                 [&](int64_t key, F32 s) { return hide_unless(load(row + key) != 0, s); });
    }
    if (const Range seen = keys_seen(query); seen.size() < round_up(count, kLanes)) {
      change_row(scores, count, [&](int64_t key, F32 s) {
        s = hide_unless(key_numbers(key) >= static_cast<float>(seen.begin), s);
        return hide_unless(key_numbers(key) < static_cast<float>(seen.end), s);
      });
    }
    scores += kKeyBlock;
  }
}

// scores = combine(scores, operand), for an operand that is laid out as [query][key].
template <class Combine>
void ScoreRules::combine_transposed(const Operand& operand, float* scores, Combine combine) const {
  const int64_t count = keys_.size();
  alignas(kVectorBytes) float rows[kLanes][kKeyBlock];
  int64_t offsets[kLanes];
  for (int64_t first = 0; first < std::ssize(queries_); first += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, std::ssize(queries_) - first);
    Rows source = rows_of(operand, queries_.subspan(first, lanes), offsets);
    if (std::count(offsets, offsets + lanes, offsets[0]) == lanes) {
      source.count = 1;
      load_rows(source, rows[0], 0);
      change_keys(scores + first, count,
                  [&](int64_t key, F32 s) { return combine(s, splat(rows[0][key])); });
      continue;
    }
    std::fill(offsets + lanes, offsets + kLanes, offsets[0]);
    source.count = kLanes;
    if (source.is_dense() && count % kLanes == 0 && source.dtype != DType::f64) {
      const auto in_place = [&]<class T>() { combine_squares<T>(source, scores + first, combine); };
      source.dtype == DType::boolean ? in_place.template operator()<Bool>()
                                     : visit_narrow_float(source.dtype, in_place);
      continue;
    }
    load_rows(source, rows[0], kKeyBlock);
    for (int64_t lane = 0; lane < kLanes; ++lane) offsets[lane] = lane * int64_t{sizeof(rows[0])};
    source.base = reinterpret_cast<const std::byte*>(rows);
    combine_squares<float>(source, scores + first, combine);
  }
}

bool ScoreRules::apply_with_queries_in_lanes(float* scores) const {
  const int64_t count = keys_.size();
  const int64_t padded = round_up(count, kMaxTileHeight);
  const int64_t lanes = std::ssize(queries_);
  const auto for_each_vector = [&](auto visit) {
    for (int64_t first = 0; first < lanes; first += kLanes) visit(first, scores + first);
  };
  const auto per_query = [&](int64_t first, auto value_of) {
    float values[kLanes] = {};
    for (int64_t i = 0; i < std::min<int64_t>(kLanes, lanes - first); ++i) {
      values[i] = static_cast<float>(value_of(queries_[first + i]));
    }
    return load(values);
  };
  bool changed = false;

  if (const float cap = sequence_.problem.softcap; cap != 0) {
    for_each_vector([&](int64_t, float* vector) {
      change_keys(vector, count, [&](int64_t, F32 s) { return soft_cap(s, cap); });
    });
    changed = true;
  }
  for (const int i : {0, 1}) {
    if (biases_[i] == Visible::all) continue;
    combine_transposed(sequence_.biases[i], scores,
                       [](F32 s, F32 bias) { return add_bias(s, bias); });
    changed = true;
  }
  if (sequence_.alibi_slopes) {
    for_each_vector([&](int64_t first, float* vector) {
      const F32 slope = per_query(first, [&](Query q) { return sequence_.alibi_slopes.number(q); });
      const F32 position =
          per_query(first, [&](Query q) { return sequence_.position(q.row) - keys_.begin; });
      change_keys(vector, count, [&](int64_t key, F32 s) {
        return s - slope * magnitude_of(position - static_cast<float>(key));
      });
    });
    changed = true;
  }
  if (mask_ != Visible::all) {
    combine_transposed(sequence_.mask, scores,
                       [](F32 s, F32 value) { return hide_unless(value != 0, s); });
    changed = true;
  }
  // Later queries never see earlier keys, so the two ends tell whether any key is hidden.
  if (keys_seen(queries_.front()).end < padded || keys_seen(queries_.back()).begin > 0) {
    for_each_vector([&](int64_t first, float* vector) {
      const F32 begin = per_query(first, [&](Query q) { return keys_seen(q).begin; });
      const F32 end = per_query(first, [&](Query q) { return keys_seen(q).end; });
      change_keys(vector, padded, [&](int64_t key, F32 s) {
        const auto number = static_cast<float>(key);
        return hide_unless(number < end, hide_unless(number >= begin, s));
      });
    });
    changed = true;
  }
  return changed;
}

TW_TARGET_END
