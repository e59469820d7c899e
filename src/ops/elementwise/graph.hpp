// Expressions as flat lists, before dtypes are known.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "tilewright/expression.hpp"

namespace tilewright {

struct GraphNode {
  enum class Kind : std::uint8_t { input, constant, cast, scale, apply };

  Kind kind;
  Op op;             // For apply.
  DType dtype;       // For cast.
  int arguments[3];  // Earlier nodes, or the number of an input.
  Scalar constant;
};

struct Fused::Graph {
  std::vector<GraphNode> nodes;
  std::vector<int> outputs;
  std::uint64_t identity;  // No other graph has it, even after this one is gone.
};

// Every op has at most three new leaves.
inline constexpr int kMaxGraphNodes = 4 * kMaxFusedOps + kMaxFusedTensors;

std::string_view name_of(Op op);

constexpr int arity_of(Op op) { return op < Op::add ? 1 : op < Op::where ? 2 : 3; }
constexpr bool is_comparison(Op op) { return op >= Op::eq && op <= Op::ge; }

// How many of its arguments are earlier nodes.
constexpr int arity_of(const GraphNode& node) {
  using Kind = GraphNode::Kind;
  if (node.kind == Kind::apply) return arity_of(node.op);
  return node.kind == Kind::scale ? 3 : node.kind == Kind::cast ? 1 : 0;
}

// One op on its operands. add and mul fold up to eight from the left.
Expr fold(Op op, const std::vector<Expr>& operands);

// Single ops over their inputs, in order.
const Fused& expression_of(Op op, std::size_t inputs);
const Fused& clamp_expression();
const Fused& scale_expression();

}  // namespace tilewright
