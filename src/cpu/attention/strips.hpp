// The inner loops of decode: a few queries against a strip of K or V rows, read in place.
#pragma once

#include "cpu/simd/shuffle.hpp"

TW_TARGET_BEGIN

inline constexpr int64_t kStripKeys = 16;

// kStripKeys dense rows. A short strip repeats its last row, so all of them can be read.
struct Strip {
  const std::byte* base;
  const int64_t* offsets;

  template <class T>
  TW_INLINE const T* row(int64_t key) const {
    return reinterpret_cast<const T*>(base + offsets[key]);
  }
};

// Rows of floats that belong to consecutive queries.
struct QueryRows {
  float* data;
  int64_t stride;

  TW_INLINE float* operator[](int64_t query) const { return data + query * stride; }
  TW_INLINE QueryRows from(int64_t query, int64_t column = 0) const {
    return {(*this)[query] + column, stride};
  }
};

// Both loops prefetch `ahead`, the strip that is read next: one strip is about the 4 KiB that must
// be in flight to keep memory busy.
struct StripWork {
  Strip strip;
  Strip ahead;
  int64_t keys;
  int64_t columns;
  int64_t queries;
};

// scores[query][key] = scale · q[query] · strip[key]. Rows of q are padded with zeros.
void score_strip(DType dtype, const StripWork& work, QueryRows q, float scale, QueryRows scores);

// sums[query] += Σ weights[query][key] · strip[key].
void weigh_strip(DType dtype, const StripWork& work, QueryRows weights, QueryRows sums);

TW_TARGET_END
