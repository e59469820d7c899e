// Everything between scale·q·k and the softmax: softcap, biases, ALiBi and the masks.
#pragma once

#include <span>

#include "cpu/attention/coverage.hpp"
#include "cpu/tile/multiply.hpp"

TW_TARGET_BEGIN

// The scores of some queries against at most kKeyBlock keys.
class ScoreRules {
 public:
  ScoreRules(const Sequence& sequence, std::span<const Query> queries, Range keys);

  // Whether the mask or a bias hides all of these keys from all of these queries.
  bool all_hidden() const {
    return mask_ == Visible::none || biases_[0] == Visible::none || biases_[1] == Visible::none;
  }

  // Leaves out the last keys where no query sees them, and returns those that remain.
  Range drop_hidden_tail();

  // Changes scores laid out as [query][kKeyBlock]. Lanes past the last key become minus infinity.
  void apply_with_keys_in_lanes(float* scores) const;

  // Changes scores laid out as [key][kTileWidth], with the keys padded to kMaxTileHeight; the
  // padding becomes minus infinity. Returns false if there was nothing to change.
  bool apply_with_queries_in_lanes(float* scores) const;

 private:
  Rows rows_of(const Operand& operand, std::span<const Query> queries, int64_t* offsets) const;
  Range keys_seen(Query query) const;

  template <class Combine>
  void combine_transposed(const Operand& operand, float* scores, Combine combine) const;

  const Sequence& sequence_;
  std::span<const Query> queries_;
  Range keys_;
  Visible mask_;
  std::array<Visible, 2> biases_;
};

TW_TARGET_END
