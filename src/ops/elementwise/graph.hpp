// Expressions as flat lists, before dtypes are known.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "tilewright/expression.hpp"

namespace tilewright {

struct GraphNode {
  enum class Kind : std::uint8_t { input, constant, cast, apply };

  Kind kind;
  Op op;             // For apply.
  DType dtype;       // For cast.
  int arguments[3];  // Earlier nodes, or the number of an input.
  Scalar constant;
};

struct Fused::Graph {
  std::vector<GraphNode> nodes;
  std::vector<int> outputs;
};

// Every op has at most three new leaves.
inline constexpr int kMaxGraphNodes = 4 * kMaxFusedOps + kMaxFusedTensors;

std::string_view name_of(Op op);

constexpr int arity_of(Op op) { return op < Op::add ? 1 : op < Op::where ? 2 : 3; }
constexpr bool is_comparison(Op op) { return op >= Op::eq && op <= Op::ge; }

// One op over its inputs. add and mul fold up to eight from the left.
class SingleOpGraph {
 public:
  SingleOpGraph(Op op, std::size_t inputs);

  std::span<const GraphNode> nodes() const { return {nodes_, std::size_t(output_) + 1}; }
  std::span<const int> outputs() const { return {&output_, 1}; }

 private:
  static constexpr std::size_t kMaxFolded = 8;
  GraphNode nodes_[2 * kMaxFolded];
  int output_ = -1;
};

}  // namespace tilewright
