// The inner loops of products that are bound by memory: a few rows of floats, the queries, against
// a strip of a large matrix's rows, the keys, which are read in place.
#pragma once

#include "cpu/matrix.hpp"
#include "cpu/simd/shuffle.hpp"

TW_TARGET_BEGIN

inline constexpr int64_t kStripRows = 16;

// kStripRows dense rows. A short strip repeats its last row, so all of them can be read.
struct Strip {
  const std::byte* base;
  const int64_t* offsets;

  template <class T>
  TW_INLINE const T* row(int64_t key) const {
    return reinterpret_cast<const T*>(base + offsets[key]);
  }
};

// Both loops prefetch `ahead`, a strip that is read soon: about 4 KiB must be in flight to keep
// memory busy.
struct StripWork {
  Strip strip;
  Strip ahead;
  int64_t keys;
  int64_t columns;
  int64_t queries;
};

// Whether the loops below can read dense rows of a dtype.
bool strips_can_read(DType dtype);

// scores[query][key] = scale · q[query] · strip[key]. Rows of q are padded with zeros.
void dot_strip(DType dtype, const StripWork& work, FloatRows q, float scale, FloatRows scores);

// sums[query] += Σ weights[query][key] · strip[key].
void weigh_strip(DType dtype, const StripWork& work, FloatRows weights, FloatRows sums);

TW_TARGET_END
