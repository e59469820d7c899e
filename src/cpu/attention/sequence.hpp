// One batch entry of an attention problem, with its addresses worked out.
#pragma once

#include <algorithm>
#include <array>

#include "core/element.hpp"
#include "ops/attention_problem.hpp"

namespace tilewright::cpu {

struct Query {
  int64_t head;
  int64_t row;
};

// A [heads, rows, columns] tensor with strides in bytes. It is false if the argument is absent.
struct Operand {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  explicit operator bool() const { return data != nullptr; }
  int64_t offset(Query query) const { return query.head * head_stride + query.row * row_stride; }
  std::byte* row(Query query) const { return data + offset(query); }
  float number(Query query) const { return read_number<float>(row(query), dtype); }
};

// The queries that share a K/V head are numbered row by row, with the group's heads innermost.
// So each K/V row is read once for the whole group, and neighbouring queries see similar keys.
struct Sequence {
  Sequence(const AttentionProblem& whole, int64_t entry);

  int64_t query_count() const { return rows * group; }

  void list_queries(int64_t kv_head, Range numbers, Query* queries) const;

  // The byte offsets of some keys within a head of k or v.
  void locate_keys(const Operand& operand, Range some, int64_t* offsets) const;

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
  int64_t rows;
  int64_t keys;  // Those in use.
  int64_t first_position;
  Operand q, k, v, out, lse, mask, alibi_slopes, sinks;
  std::array<Operand, 2> biases;
};

// Throws if a value in kv_lengths is out of range.
void check_lengths(const AttentionProblem& problem);

}  // namespace tilewright::cpu
