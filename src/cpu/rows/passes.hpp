// The inner loops of the norms and softmax. Each is one pass over a block of rows, which either
// reduces every row to a number or two, or writes the results.
//
// A vector lies along one row, or across several. Both ways add a row's values in the same order.
#pragma once

#include "cpu/matrix.hpp"
#include "cpu/simd/simd.hpp"

TW_TARGET_BEGIN

inline constexpr int64_t kMostBlockRows = 256;

// Shorter rows are always taken across.
inline constexpr int64_t kShortestAlong = 32;

// A row has this many partial sums: four vectors, to cover the latency of an addition.
inline constexpr int kPartialSums = 4 * kLanes;

// What the passes need to know of a row. The norms work on d = x·scale + shift, and softmax on
// d = x + shift.
template <class Number>
struct RowTerms {
  Number scale;
  Number shift;
  Number centre;
  Number factor;
};

using PerRow = float[kMostBlockRows];

// A weight or a bias. The mask is zero if one vector stands for all of it.
struct RowVector {
  const float* data;
  int64_t mask;

  RowVector from(int64_t column) const { return {data + (column & mask), mask}; }
};

// Along, x and out have dense rows. Across, they are the same float32 tile, which is transposed and
// padded to whole vectors of rows.
struct RowBlock {
  Plane x;
  Plane out;
  Extent extent;
  FloatRows exponentials;  // Where they are kept, if anywhere. Across, that is the tile.
  RowVector weight;
  RowVector bias;
  int64_t ahead;         // From x to what should be prefetched, in bytes.
  float* partials;       // Across, room for 2·kPartialSums values for each row.
  bool streams = false;  // Along, and never in place.
};

struct RowPasses {
  // The first total of a row goes to totals[row], and the second `stride` further.
  using Reduction = void (*)(const RowBlock&, const RowTerms<PerRow>&, FloatRows totals);
  using Writer = void (*)(const RowBlock&, const RowTerms<PerRow>&);

  Reduction maximum;
  Reduction exponentials;  // Σ e^d
  Reduction squares;       // Σ d², with no shift
  Reduction moments;       // Σ d² and Σ d

  Writer softmax;      // e^d·factor, from the kept exponentials
  Writer log_softmax;  // d − centre
  Writer rms_norm;     // d·factor·weight, with no shift
  Writer layer_norm;   // (d − centre)·factor·weight + bias
};

const RowPasses& passes_along(DType dtype);
const RowPasses& passes_across();

TW_TARGET_END
