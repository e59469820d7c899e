#include "ops/elementwise/graph.hpp"

#include <array>
#include <atomic>
#include <map>

#include "core/text.hpp"
#include "tilewright/elementwise.hpp"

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

constexpr std::size_t kMaxFolded = 8;

std::size_t most_operands(Op op) {
  return op == Op::add || op == Op::mul ? kMaxFolded : arity_of(op);
}

void check_operand_count(Op op, std::size_t count) {
  const auto arity = static_cast<std::size_t>(arity_of(op));
  if (op > Op::where || count < arity || count > most_operands(op)) {
    fail<TypeError>(name_of(op), "expected ", arity, most_operands(op) > arity ? " to 8" : "",
                    " operands, got ", count);
  }
}

// For each op, its expression for each number of operands, from the fewest.
std::vector<std::vector<Fused>> list_single_ops() {
  std::vector<std::vector<Fused>> expressions(static_cast<int>(Op::where) + 1);
  for (std::size_t code = 0; code < expressions.size(); ++code) {
    const auto op = static_cast<Op>(code);
    std::vector<Expr> inputs;
    while (inputs.size() < most_operands(op)) {
      inputs.push_back(Expr::input(static_cast<int>(inputs.size())));
      if (std::ssize(inputs) >= arity_of(op))
        expressions[code].push_back(Fused({fold(op, inputs)}));
    }
  }
  return expressions;
}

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

Expr fold(Op op, const std::vector<Expr>& operands) {
  check_operand_count(op, operands.size());
  const auto rest = operands.begin() + arity_of(op);
  Expr result(op, {operands.begin(), rest});
  for (auto next = rest; next != operands.end(); ++next) result = Expr(op, {result, *next});
  return result;
}

const Fused& expression_of(Op op, std::size_t inputs) {
  static const auto expressions = list_single_ops();
  check_operand_count(op, inputs);
  return expressions[static_cast<int>(op)][inputs - arity_of(op)];
}

const Fused& clamp_expression() {
  static const Fused expression({clamp(Expr::input(0), Expr::input(1), Expr::input(2))});
  return expression;
}

const Fused& scale_expression() {
  static const Fused expression({Expr::input(0).scaled(Expr::input(1), Expr::input(2))});
  return expression;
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

Expr Expr::scaled(const Expr& factor, const Expr& bias) const {
  return Expr(make_node({GraphNode::Kind::scale, {}, {}, {}, {}}, {*this, factor, bias}));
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
  static std::atomic<std::uint64_t> made = 0;
  graph_ = std::make_shared<Graph>(Graph{std::move(flattener.nodes), std::move(numbers), ++made});
}

}  // namespace tilewright
