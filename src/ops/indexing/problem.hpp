#pragma once

#include <string_view>

#include "core/view.hpp"
#include "tilewright/indexing.hpp"

namespace tilewright {

// The indices as the caller gave them. The back end checks their values.
struct IndexCheck {
  std::string_view op;
  const TensorView& index;
  int64_t bound;
  std::optional<int64_t> ignored{};
};

// Pairs each element of `values` with the element of `table` that has the same coordinates, but
// along `dim` the one in `index`. All have one rank, at least 1, and index has values' shape.
// The table may be larger along any axis.
struct IndexedAccess {
  TensorView table;
  TensorView index;
  TensorView values;
  int dim;
};

// values = table[index].
struct GatherProblem {
  IndexedAccess access;
  IndexCheck check;
  bool overlaps;
  bool out_is_fresh;  // Nobody sees it after an error, so indices may be checked on the way.
};

// table = initial, then table[index] = reduce(table[index], values).
struct ScatterProblem {
  IndexedAccess access;
  IndexCheck check;
  TensorView initial;
  Reduce reduce;
  bool overlaps;  // The table with the index or the values.
};

// Forward, `losses` is written from `scores`; backward, the other way round with their gradients.
struct NllLossProblem {
  TensorView scores;  // [classes, target's shape...]
  TensorView losses;  // Target's shape, or no dimensions.
  IndexCheck target;
  const NllLossOptions& options;
  bool is_backward;
  bool overlaps;
};

// What the bindings need in order to allocate results.
Dims index_select_shape(const TensorView& x, int64_t dim, const TensorView& index);
void gather_fresh(const TensorView& x, int64_t dim, const TensorView& index, const TensorView& out,
                  Context& context);

}  // namespace tilewright
