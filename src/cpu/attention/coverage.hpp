// Which keys of a block a mask or a bias hides. A bias hides with minus infinity.
#pragma once

#include <span>

#include "cpu/attention/sequence.hpp"

namespace tilewright::cpu {

// Kernels take this many keys at a time. A tile of scores is then 24 KiB with 64-byte vectors.
inline constexpr int64_t kKeyBlock = 128;

// With `all`, no score changes: the operand is absent, a mask of true, or a bias of zeros.
enum class Visible : std::uint8_t { none, some, all };

// Both take at most kKeyBlock keys.
Visible scan_keys(const Operand& operand, std::span<const Query> queries, Range keys);

// A key from which on none is visible, rounded up to keep whole vectors. At least one key stays.
int64_t end_of_visible_keys(const Operand& operand, std::span<const Query> queries, Range keys);

}  // namespace tilewright::cpu
