#pragma once

#include <optional>

#include "core/view.hpp"

namespace tilewright {

// In both problems, rows lie along the last axis, and x and out are not empty.

// A norm or a softmax.
struct NormalizeProblem {
  enum class Kind : std::uint8_t { rms_norm, layer_norm, softmax, log_softmax };

  Kind kind;
  TensorView x;
  TensorView out;
  std::optional<TensorView> weight{};
  std::optional<TensorView> bias{};
  float eps = 0;
  bool in_place = false;
};

struct RopeProblem {
  TensorView x;
  TensorView out;
  TensorView cos;  // Broadcast to [..., pairs].
  TensorView sin;
  bool interleaved;
  bool in_place = false;
};

}  // namespace tilewright
