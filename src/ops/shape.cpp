#include "ops/shape.hpp"

namespace tilewright {

Shape::Shape(const TensorView& argument) : sizes_(argument.sizes) {
  for (int axis = 0; axis < argument.rank(); ++axis) sources_[axis] = {argument.storage, axis};
}

Shape Shape::then(int64_t size, Source source) const {
  Shape longer = *this;
  longer.sizes_.push_back(size);
  longer.sources_[sizes_.size()] = source;
  return longer;
}

Shape Shape::then(const TensorView& argument, int axis) const {
  if (axis < 0) axis += argument.rank();
  return then(argument.sizes[axis], {argument.storage, axis});
}

Shape Shape::without_last(int count) const {
  Shape shorter = *this;
  shorter.sizes_ = drop_last(sizes_, count);
  return shorter;
}

std::optional<Shape> Shape::broadcast_with(const Shape& other) const {
  const auto sizes = broadcast_shapes(sizes_, other.sizes_);
  if (!sizes) return std::nullopt;
  Shape result;
  result.sizes_ = *sizes;
  for (int axis = 0; axis < sizes->size(); ++axis) {
    const int own = axis + sizes_.size() - sizes->size();
    const bool is_own = own >= 0 && sizes_[own] == (*sizes)[axis];
    result.sources_[axis] =
        is_own ? sources_[own] : other.sources_[axis + other.sizes_.size() - sizes->size()];
  }
  return result;
}

}  // namespace tilewright
