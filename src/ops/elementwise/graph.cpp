#include "ops/elementwise/graph.hpp"

#include <array>
#include <map>

#include "core/text.hpp"

namespace tilewright {

struct Expr::Node {
  GraphNode description;
  std::vector<Expr> arguments{};
  int depth = 0;
};

namespace {

[[noreturn]] void refuse_size() {
  fail<ValueError>("fuse", "expected at most ", kMaxFusedOps, " operations, got more");
}

std::shared_ptr<const Expr::Node> make_node(GraphNode description, std::vector<Expr> arguments) {
  int depth = 0;
  for (const Expr& argument : arguments) depth = std::max(depth, argument.node().depth + 1);
  if (depth > kMaxFusedOps) refuse_size();
  return std::make_shared<Expr::Node>(Expr::Node{description, std::move(arguments), depth});
}

// Lists each node once, after its arguments.
class Flattener {
 public:
  int add(const Expr::Node& node) {
    if (const auto found = numbers_.find(&node); found != numbers_.end()) return found->second;
    GraphNode description = node.description;
    for (std::size_t i = 0; i < node.arguments.size(); ++i) {
      description.arguments[i] = add(node.arguments[i].node());
    }
    if (!node.arguments.empty() && ++ops_ > kMaxFusedOps) refuse_size();
    nodes.push_back(description);
    return numbers_[&node] = static_cast<int>(nodes.size()) - 1;
  }

  std::vector<GraphNode> nodes;

 private:
  std::map<const Expr::Node*, int> numbers_;
  int ops_ = 0;
};

}  // namespace

std::string_view name_of(Op op) {
  static constexpr std::array<std::string_view, 26> kNames{
      "neg",     "abs",  "exp",       "log", "sqrt", "rsqrt", "tanh", "sigmoid", "relu",
      "silu",    "gelu", "gelu_tanh", "add", "sub",  "mul",   "div",  "pow",     "maximum",
      "minimum", "eq",   "ne",        "lt",  "le",   "gt",    "ge",   "where"};
  const auto index = static_cast<std::size_t>(op);
  if (index >= kNames.size()) fail<ValueError>("apply", "op must be an Op, got ", index);
  return kNames[index];
}

SingleOpGraph::SingleOpGraph(Op op, std::size_t inputs) {
  const bool folds = op == Op::add || op == Op::mul;
  const auto arity = static_cast<std::size_t>(arity_of(op));
  if (inputs < arity || inputs > (folds ? kMaxFolded : arity)) {
    fail<TypeError>(name_of(op), "expected ", arity, folds ? " to 8" : "", " operands, got ",
                    inputs);
  }
  const auto count = static_cast<int>(inputs);
  for (int i = 0; i < count; ++i) nodes_[++output_] = {GraphNode::Kind::input, op, {}, {i}, {}};
  nodes_[++output_] = {GraphNode::Kind::apply, op, {}, {0, 1, 2}, {}};
  for (int i = arity_of(op); i < count; ++i, ++output_) {
    nodes_[output_ + 1] = {GraphNode::Kind::apply, op, {}, {output_, i}, {}};
  }
}

Expr Expr::input(int index) {
  if (index < 0 || index >= kMaxFusedTensors) {
    fail<ValueError>("fuse", "inputs are numbered 0 to ", kMaxFusedTensors - 1, ", got ", index);
  }
  return Expr(make_node({GraphNode::Kind::input, {}, {}, {index}, {}}, {}));
}

Expr Expr::from_scalar(Scalar constant) {
  return Expr(make_node({GraphNode::Kind::constant, {}, {}, {}, constant}, {}));
}

Expr::Expr(Op op, const std::vector<Expr>& arguments)
    : node_(make_node({GraphNode::Kind::apply, op, {}, {}, {}}, arguments)) {
  const std::string_view name = name_of(op);
  if (std::ssize(arguments) != arity_of(op)) {
    fail<TypeError>(name, "expected ", arity_of(op), " operands, got ", arguments.size());
  }
}

Expr Expr::to(DType dtype) const {
  if (dtype > DType::boolean) fail<TypeError>("cast", "got ", dtype);
  return Expr(make_node({GraphNode::Kind::cast, {}, dtype, {}, {}}, {*this}));
}

Fused::Fused(const std::vector<Expr>& outputs) {
  if (outputs.empty() || outputs.size() >= kMaxFusedTensors) {
    fail<ValueError>("fuse", "expected 1 to ", kMaxFusedTensors - 1, " outputs, got ",
                     outputs.size());
  }
  Flattener flattener;
  std::vector<int> numbers;
  numbers.reserve(outputs.size());
  for (const Expr& output : outputs) numbers.push_back(flattener.add(output.node()));
  graph_ = std::make_shared<Graph>(Graph{std::move(flattener.nodes), std::move(numbers)});
}

}  // namespace tilewright
