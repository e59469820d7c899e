#pragma once

#include <string_view>

#include "core/view.hpp"
#include "tilewright/indexing.hpp"

namespace tilewright {

// The indices as the caller gave them. The back end checks their values.
struct IndexCheck {
  std::string_view op;
  TensorView index;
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
  bool out_is_fresh;  // Nobody sees it after an error, so indices may be checked on the way.
};

// The order of the updates to one element.
enum class Order : std::uint8_t { by_index, any };

// table = initial, then table[index] = reduce(table[index], values).
struct ScatterProblem {
  IndexedAccess access;
  IndexCheck check;
  TensorView initial;
  Reduce reduce;
  Order order;
};

// Forward, `losses` is written from `scores`; backward, the other way round with their gradients.
struct NllLossProblem {
  TensorView scores;  // [classes, target's shape...]
  TensorView losses;  // Target's shape, or no dimensions.
  IndexCheck target;
  NllLossOptions options;
  bool is_backward;
};

}  // namespace tilewright
