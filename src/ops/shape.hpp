#pragma once

#include <array>
#include <optional>

#include "core/view.hpp"

namespace tilewright {

// A result's sizes, each with the axis of an argument that it follows. A compiler that traces with
// symbolic sizes gets the result's from those, and needs no rule of its own.
class Shape {
 public:
  // The size is proportional to that of the argument's axis, less `spare`.
  struct Source {
    const void* storage = nullptr;  // The argument's. Null if the size is a constant.
    int axis = 0;
    int spare = 0;
  };

  Shape() = default;
  // Not explicit: a result is often shaped like an argument.
  Shape(const TensorView& argument);

  const Dims& sizes() const { return sizes_; }
  const Source& source(int axis) const { return sources_[axis]; }

  // The shape with one more axis.
  Shape then(int64_t size, Source source) const;
  // The same with an axis of an argument. A negative one counts from the end.
  Shape then(const TensorView& argument, int axis) const;
  Shape without_last(int count) const;

  // Empty where the shapes do not agree.
  std::optional<Shape> broadcast_with(const Shape& other) const;

 private:
  Dims sizes_;
  std::array<Source, kMaxRank> sources_{};
};

}  // namespace tilewright
