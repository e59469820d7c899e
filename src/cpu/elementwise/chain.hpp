// A chain is an expression of floats in which each op takes the result of the one before it, and at
// most one tensor or constant: f(a ∘ b) ∘ c, for example.
#pragma once

#include <cmath>

#include "cpu/elementwise/kernels.hpp"
#include "cpu/elementwise/ops.hpp"
#include "ops/elementwise/graph.hpp"

TW_TARGET_BEGIN

inline constexpr int kMaxLinks = 8;

// One op, with its operand if it has one.
struct Link {
  Op op;
  int tensor = -1;  // Negative for a constant.
  float constant = 0;
  StripOp call = nullptr;         // Null if join_link does the op, in registers.
  bool operand_is_first = false;  // Only for a call.
};

struct Chain {
  Link links[kMaxLinks];
  int size = 0;

  // Returns false if the value of the instruction is no chain.
  bool parse(const ElementwiseProblem& problem, int number) {
    const Instruction& step = problem.program[number];
    if (step.kind != Instruction::Kind::apply) return add_leaf(step, {Op::add});
    if (step.op > Op::minimum) return false;
    Link link{step.op};
    const bool swaps = step.arity == 2 && problem.program[step.arguments[1]].arity > 0;
    if (step.op != Op::add && step.op != Op::mul && (step.op != Op::sub || swaps)) {
      link.call = strip_op(step.op, DType::f32);
      link.operand_is_first = swaps;
    }
    if (!parse(problem, step.arguments[swaps ? 1 : 0])) return false;
    return step.arity == 1 ? add(link)
                           : add_leaf(problem.program[step.arguments[swaps ? 0 : 1]], link);
  }

  int64_t calls() const {
    return std::count_if(links, links + size,
                         [](const Link& link) { return link.call != nullptr; });
  }

  bool is_one_function() const { return size == 2 && arity_of(links[1].op) == 1; }

  double nanoseconds_per_element() const {
    return 0.03 * size + 0.3 * static_cast<double>(calls());
  }

 private:
  bool add(const Link& link) {
    if (size == kMaxLinks) return false;
    links[size++] = link;
    return true;
  }

  bool add_leaf(const Instruction& leaf, Link link) {
    if (compute_type(leaf.dtype) != DType::f32) return false;
    if (leaf.kind == Instruction::Kind::load) {
      link.tensor = leaf.arguments[0];
      return add(link);
    }
    link.constant = static_cast<float>(leaf.constant.real());
    // The low bits of a NaN could upset Spread.
    return leaf.kind == Instruction::Kind::constant && !std::isnan(link.constant) && add(link);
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

// With `is_large`, the tensors do not fit in the cache.
using ChainTile = void (*)(const Chain& chain, const Plane* planes, Extent extent, Stores stores,
                           bool is_large);

// Null unless the chain is one op, a sum of three, or x·a + b. `dense` has a bit for each link that
// is not constant along the rows, which must fill at least one vector.
ChainTile short_chain_for(const Chain& chain, DType dtype, unsigned dense);

TW_TARGET_END
