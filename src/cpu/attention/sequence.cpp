#include "cpu/attention/sequence.hpp"

namespace tilewright::cpu {

Sequence::Sequence(const AttentionProblem& whole, int64_t entry)
    : Placement(whole, entry),
      problem(whole),
      group(whole.group()),
      first_position(whole.first_position.value_or(keys - rows)),
      q(in_rows(whole.q)),
      k(in_keys(whole.k)),
      v(in_keys(whole.v)),
      out(in_rows(whole.out)),
      lse(whole.lse ? in_rows(*whole.lse) : Operand{}),
      mask(padded(whole.mask)),
      alibi_slopes(padded(whole.alibi_slopes)),
      sinks(padded(whole.sinks)),
      biases{padded(whole.biases[0]), padded(whole.biases[1])} {}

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

}  // namespace tilewright::cpu
