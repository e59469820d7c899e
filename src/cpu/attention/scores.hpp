// Everything between scale·q·k and the softmax: softcap, biases, ALiBi and the masks.
#pragma once

#include <span>

#include "cpu/attention/sequence.hpp"
#include "cpu/tile/multiply.hpp"

TW_TARGET_BEGIN

// Kernels take this many keys at a time. A tile of scores is then 24 KiB with 64-byte vectors.
inline constexpr int64_t kKeyBlock = 128;

enum class Visible : std::uint8_t { none, some, all };

// The scores of some queries against at most kKeyBlock keys.
class ScoreRules {
 public:
  ScoreRules(const Sequence& sequence, std::span<const Query> queries, Range keys);

  // Whether the mask hides all of these keys from all of these queries.
  bool all_hidden() const { return mask_ == Visible::none; }

  // Changes scores laid out as [query][kKeyBlock]. Lanes past the last key become minus infinity.
  void apply_with_keys_in_lanes(float* scores) const;

  // Changes scores laid out as [key][kTileWidth], with the keys padded to kMaxTileHeight; the
  // padding becomes minus infinity. Returns false if there was nothing to change.
  bool apply_with_queries_in_lanes(float* scores) const;

 private:
  Visible scan_mask() const;
  Rows rows_of(const Operand& operand, std::span<const Query> queries, int64_t* offsets) const;
  Range keys_seen(Query query) const;

  template <class Combine>
  void combine_transposed(const Operand& operand, float* scores, Combine combine) const;

  const Sequence& sequence_;
  std::span<const Query> queries_;
  Range keys_;
  Visible mask_;
};

TW_TARGET_END
