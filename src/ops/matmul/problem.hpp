#pragma once

#include <optional>

#include "core/view.hpp"

namespace tilewright {

// out [batch..., m, n] = a [batch..., m, k] · b [batch..., k, n] + bias, checked. The views are
// broadcast to those shapes, and the bias to out's. out is not empty, though k may be 0.
struct MatmulProblem {
  Dims batch;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  TensorView a, b, out;
  std::optional<TensorView> bias;

  // The same problem as outᵀ = bᵀ·aᵀ.
  MatmulProblem transposed() const {
    const auto turn = [this](const TensorView& view) {
      return transpose(view, batch.size(), batch.size() + 1);
    };
    const auto turned_bias = bias ? std::optional(turn(*bias)) : std::nullopt;
    return {batch, n, m, k, turn(b), turn(a), turn(out), turned_bias};
  }
};

}  // namespace tilewright
