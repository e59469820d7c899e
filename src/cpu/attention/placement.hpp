// Finds one sequence within a padded, packed or paged batch.
#pragma once

#include <string_view>

#include "core/element.hpp"
#include "cpu/matrix.hpp"
#include "ops/attention/problem.hpp"

namespace tilewright::cpu {

struct Query {
  int64_t head;
  int64_t row;
};

// One matrix for each head. It is false if the argument is absent.
struct Operand : Matrix {
  int64_t head_stride = 0;
  int64_t page_stride = 0;

  explicit operator bool() const { return data != nullptr; }
  int64_t offset(Query query) const { return query.head * head_stride + query.row * row_stride; }
  std::byte* row(Query query) const { return data + offset(query); }
  float number(Query query) const { return read_number<float>(row(query), dtype); }
};

class Placement {
 public:
  Placement(const Batching& batching, int64_t entry);

  // This sequence's part of a tensor that is laid out like a bias, like q, or like k.
  Operand padded(const std::optional<TensorView>& view) const {
    return view ? part_of(*view, at_, 0) : Operand{};
  }
  Operand in_rows(const TensorView& view) const { return part_of(view, at_, first_row_); }
  Operand in_keys(const TensorView& view) const;

  // The byte offsets of some keys within a head of an operand from in_keys().
  void locate_keys(const Operand& operand, Range some, int64_t* offsets) const;

  int64_t rows;
  int64_t keys;  // Those in use.

 private:
  static Operand part_of(const TensorView& view, const Dims& at, int64_t first_row);

  const Batching& batching_;
  Dims at_;
  int64_t first_row_ = 0;
  int64_t first_key_ = 0;
};

// Whether no tensor gives the sequences lengths of their own.
inline bool has_equal_sequences(const Batching& batching) {
  return !batching.q_offsets && !batching.kv_offsets && !batching.kv_lengths;
}

// Throws if an offset, a length or the number of a page in use is out of range.
void check_batching(std::string_view op, const Batching& batching);

}  // namespace tilewright::cpu
