// Products of small float32 matrices that lie in the cache.
#pragma once

#include "cpu/tile/multiply.hpp"

TW_TARGET_BEGIN

// Strides count floats.
struct LeftMatrix {
  const float* data;
  int64_t row_stride;
  int64_t step_stride;
};

struct ProductSizes {
  int64_t rows;  // A multiple of kMaxTileHeight.
  int64_t columns;
  int64_t steps;
};

// c = factor · a·b
void store_product(LeftMatrix a, FloatRows b, FloatRows c, ProductSizes sizes, float factor);

// c += a·b
void add_product(LeftMatrix a, FloatRows b, FloatRows c, ProductSizes sizes);

TW_TARGET_END
