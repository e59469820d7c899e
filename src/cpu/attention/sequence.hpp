// One batch entry of an attention problem, with its addresses worked out.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/attention/placement.hpp"

namespace tilewright::cpu {

// The queries that share a K/V head are numbered row by row, with the group's heads innermost.
// So each K/V row is read once for the whole group, and neighbouring queries see similar keys.
struct Sequence : Placement {
  Sequence(const AttentionProblem& whole, int64_t entry);

  int64_t query_count() const { return rows * group; }

  void list_queries(int64_t kv_head, Range numbers, Query* queries) const;

  int64_t position(int64_t row) const { return first_position + row; }

  // The keys that the window and the length leave to one row, or to any of a run of rows.
  Range keys_seen(int64_t row) const { return keys_seen(row, row); }
  Range keys_seen(int64_t first_row, int64_t last_row) const {
    return intersect({0, keys},
                     {position(first_row) - problem.left, position(last_row) + problem.right + 1});
  }

  bool may_hide_keys() const {
    return mask || biases[0] || biases[1] || problem.left < kUnbounded ||
           problem.right < kUnbounded;
  }

  const AttentionProblem& problem;
  int64_t group;
  int64_t first_position;
  Operand q, k, v, out, lse, mask, alibi_slopes, sinks;
  std::array<Operand, 2> biases;
};

}  // namespace tilewright::cpu
