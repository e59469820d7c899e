#pragma once

#include "conformance/harness.hpp"
#include "tilewright/attention.hpp"

namespace tilewright::conformance {

struct AttentionShape {
  Dims batch{};
  int64_t heads = 1, kv_heads = 1, rows = 1, keys = 1, d = 8, dv = 8;
};

// Random inputs with values of V within ±1, which a case may change before it calls check().
class AttentionCase {
 public:
  AttentionCase(Harness& harness, const AttentionShape& sizes, DType dtype,
                std::optional<Layout> layout = {});

  // Of a small random shape, with random options.
  static AttentionCase random(Harness& harness, DType dtype);

  // Keeps a tensor alive for as long as the case.
  TensorView keep(const GuardedTensor& tensor) { return kept_.emplace_back(tensor); }

  void add_random_options(bool with_lengths = true);

  std::string describe(std::string_view name) const;

  // Sets kv_lengths, and fills the slots past them with NaN.
  void set_lengths(const GuardedTensor& lengths);

  Dims out_sizes() const { return append(shape.batch, {shape.heads, shape.rows, shape.dv}); }

  // With `out` given, the result goes there, though it may be an input.
  void check(std::string_view name, std::optional<GuardedTensor> out = {});

  AttentionShape shape;
  GuardedTensor q, k, v;
  AttentionOptions options;

 private:
  Harness& harness_;
  std::vector<GuardedTensor> kept_;
};

// For an output within ±1. Only kernels that round the weights or the operands get room for that.
std::vector<Expectation> expect_attention(Expectation out, Expectation lse, Precision precision);
inline constexpr Tolerance kLseTolerance{2e-5, 1e-6};

}  // namespace tilewright::conformance
