// Rows are compared as bytes, so nothing is converted, and a row that heads share is read once.

#include "cpu/attention/coverage.hpp"

#include <cstring>
#include <utility>

namespace tilewright::cpu {
namespace {

template <class Bits>
constexpr std::array<Bits, kKeyBlock> repeated(Bits bits) {
  std::array<Bits, kKeyBlock> row{};
  row.fill(bits);
  return row;
}

constexpr auto kZeroRow = repeated(std::uint64_t{0});

// A row that hides every key.
const void* hiding_row(DType dtype) {
  static constexpr auto kFloat64 = repeated(double{-kInfinity});
  static constexpr auto kFloat32 = repeated(-kInfinity);
  static constexpr auto kFloat16 = repeated(std::uint16_t{0xfc00});
  static constexpr auto kBFloat16 = repeated(std::uint16_t{0xff80});
  if (dtype == DType::boolean) return kZeroRow.data();
  if (dtype == DType::f64) return kFloat64.data();
  if (dtype == DType::f32) return kFloat32.data();
  return dtype == DType::f16 ? kFloat16.data() : kBFloat16.data();
}

bool has_dense_rows(const Operand& operand) {
  return operand.column_stride == size_of(operand.dtype);
}

}  // namespace

Visible scan_keys(const Operand& operand, std::span<const Query> queries, Range keys) {
  if (!operand) return Visible::all;
  if (!has_dense_rows(operand)) return Visible::some;
  const void* hiding = hiding_row(operand.dtype);
  const int64_t bytes = keys.size() * operand.column_stride;
  bool all_hidden = true;
  bool all_plain = true;
  const std::byte* previous = nullptr;
  for (const Query query : queries) {
    const std::byte* row = operand.row(query) + keys.begin * operand.column_stride;
    if (row == std::exchange(previous, row)) continue;
    all_hidden = all_hidden && std::memcmp(row, hiding, bytes) == 0;
    all_plain = all_plain &&
                (operand.dtype == DType::boolean ? std::memchr(row, 0, bytes) == nullptr
                                                 : std::memcmp(row, kZeroRow.data(), bytes) == 0);
    if (!all_hidden && !all_plain) return Visible::some;
  }
  return all_plain ? Visible::all : Visible::none;
}

int64_t end_of_visible_keys(const Operand& operand, std::span<const Query> queries, Range keys) {
  constexpr int64_t kStep = 16;  // The widest vector.
  if (!has_dense_rows(operand)) return keys.end;
  const void* hiding = hiding_row(operand.dtype);
  const int64_t size = operand.column_stride;
  int64_t end = keys.begin + kStep;
  // Under a causal mask the last query sees furthest, and the others take one comparison each.
  for (auto query = queries.rbegin(); query != queries.rend() && end < keys.end; ++query) {
    const std::byte* row = operand.row(*query);
    while (end < keys.end && std::memcmp(row + end * size, hiding, (keys.end - end) * size) != 0) {
      end += kStep;
    }
  }
  return std::min(end, keys.end);
}

}  // namespace tilewright::cpu
