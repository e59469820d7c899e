// From an item's number to its addresses.

layout(constant_id = 0) const int RANK = 8;
layout(constant_id = 1) const bool IS_WIDE = true;

struct Walk {
  int64_t count;
  int64_t sizes[8];
  Divisor divisors[8];
  int rank;
  int is_wide;
};

const int SCATTERED = 0, REPEATED = 1, ALIGNED = 2;

struct Strided {
  Address data;
  int64_t strides[8];
  int dtype;
  int access;
};

// Those of this invocation's item, found once for all operands.
int64_t coordinates[8];

void locate(Walk walk, int64_t item) {
  [[unroll]] for (int axis = 0; axis + 1 < RANK; ++axis) {
    int64_t outer = IS_WIDE ? item / walk.sizes[axis] : int64_t(divide(uint(item), walk.divisors[axis]));
    coordinates[axis] = item - outer * walk.sizes[axis];
    item = outer;
  }
  coordinates[RANK - 1] = item;
}

// An item spans `step` elements along the first `axes` axes.
Address address_in(Strided operand, int step, int axes) {
  int64_t offset = 0;
  [[unroll]] for (int axis = 0; axis < RANK; ++axis) {
    offset += coordinates[axis] * operand.strides[axis] * (axis < axes ? step : 1);
  }
  return operand.data + offset;
}

Address address_in(Strided operand) { return address_in(operand, 1, 0); }
