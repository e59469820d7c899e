#include "cpu/attention/sequence.hpp"

#include "core/text.hpp"
#include "core/view.hpp"

namespace tilewright::cpu {
namespace {

Operand operand_at(const TensorView& view, const Dims& entry) {
  const int64_t size = size_of(view.dtype);
  const int heads = entry.size();
  return {address_of(view, entry), view.dtype, view.strides[heads] * size,
          view.strides[heads + 1] * size, view.strides[heads + 2] * size};
}

Operand operand_at(const std::optional<TensorView>& view, const Dims& entry) {
  return view ? operand_at(*view, entry) : Operand{};
}

int64_t keys_in_use(const AttentionProblem& problem, const Dims& entry) {
  const auto& lengths = problem.kv_lengths;
  return lengths ? read_number<int64_t>(address_of(*lengths, entry), lengths->dtype) : problem.keys;
}

}  // namespace

Sequence::Sequence(const AttentionProblem& whole, int64_t entry)
    : problem(whole), group(whole.group()), rows(whole.rows) {
  const Dims at = unravel(entry, problem.batch);
  keys = keys_in_use(problem, at);
  first_position = problem.top_left ? 0 : keys - rows;
  q = operand_at(problem.q, at);
  k = operand_at(problem.k, at);
  v = operand_at(problem.v, at);
  out = operand_at(problem.out, at);
  lse = operand_at(problem.lse, at);
  mask = operand_at(problem.mask, at);
  alibi_slopes = operand_at(problem.alibi_slopes, at);
  sinks = operand_at(problem.sinks, at);
  biases = {operand_at(problem.biases[0], at), operand_at(problem.biases[1], at)};
}

void Sequence::list_queries(int64_t kv_head, Range numbers, Query* queries) const {
  int64_t row = numbers.begin / group;
  int64_t member = numbers.begin % group;
  for (int64_t i = 0; i < numbers.size(); ++i) {
    queries[i] = {kv_head * group + member, row};
    if (++member == group) {
      member = 0;
      ++row;
    }
  }
}

void Sequence::locate_keys(const Operand& operand, Range some, int64_t* offsets) const {
  const int64_t stride = operand.row_stride;
  for (int64_t i = 0; i < some.size(); ++i) offsets[i] = (some.begin + i) * stride;
}

void check_lengths(const AttentionProblem& problem) {
  if (!problem.kv_lengths) return;
  for (int64_t entry = 0; entry < element_count(problem.batch); ++entry) {
    const Dims at = unravel(entry, problem.batch);
    const int64_t length = keys_in_use(problem, at);
    if (length < 0 || length > problem.keys) {
      fail<ValueError>("attention", "kv_lengths must be 0 to ", problem.keys, ", got ", length,
                       " at ", at);
    }
  }
}

}  // namespace tilewright::cpu
