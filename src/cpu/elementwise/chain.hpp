// A chain is ((a ∘ b) ∘ c) ∘ ..., where each ∘ is +, - or ·.
#pragma once

#include <cmath>

#include "cpu/elementwise/kernels.hpp"

TW_TARGET_BEGIN

inline constexpr int kMaxLinks = 8;

// One operand, and how it joins all before it.
struct Link {
  Op op;
  int tensor;  // Negative for a constant.
  float constant;
};

struct Chain {
  Link links[kMaxLinks];
  int size = 0;

  // Returns false if the value of the instruction is no chain.
  bool parse(const ElementwiseProblem& problem, int number) {
    const Instruction& step = problem.program[number];
    if (step.kind != Instruction::Kind::apply) return add_leaf(step, Op::add);
    return (step.op == Op::add || step.op == Op::sub || step.op == Op::mul) &&
           parse(problem, step.arguments[0]) &&
           add_leaf(problem.program[step.arguments[1]], step.op);
  }

  bool add_leaf(const Instruction& leaf, Op op) {
    if (size == kMaxLinks || compute_type(leaf.dtype) != DType::f32) return false;
    if (leaf.kind == Instruction::Kind::constant) {
      if (std::isnan(leaf.constant.real())) return false;  // Its low bits could upset Spread.
      links[size++] = {op, -1, static_cast<float>(leaf.constant.real())};
    } else if (leaf.kind == Instruction::Kind::load) {
      links[size++] = {op, leaf.arguments[0], 0};
    } else {
      return false;
    }
    return true;
  }
};

template <class T>
TW_INLINE T* row_of(const Plane& plane, int64_t row) {
  return reinterpret_cast<T*>(plane.data + row * plane.row_stride);
}

template <class T>
TW_INLINE F32 repeat(const T* element) {
  using Bits = typename Stored<T>::Bits;
  return Stored<T>::decode(read_as<LaneOf<Bits>>(element) - Bits{});
}

TW_INLINE F32 join_link(Op op, F32 a, F32 b) {
  return op == Op::add ? a + b : op == Op::mul ? a * b : a - b;
}

using ChainTile = void (*)(const Chain& chain, const Plane* planes, Extent extent, Stores stores);

// Null unless the chain is one op, a sum of three, or x·a + b. `dense` has a bit for each link that
// is not constant along the rows, which must fill at least one vector.
ChainTile short_chain_for(const Chain& chain, DType dtype, unsigned dense);

TW_TARGET_END
