#pragma once

#include <initializer_list>
#include <memory>
#include <span>
#include <vector>

#include "tilewright/context.hpp"
#include "tilewright/scalar.hpp"

namespace tilewright {

inline constexpr int kMaxFusedTensors = 32;  ///< Inputs and outputs together.
inline constexpr int kMaxFusedOps = 256;

// clang-format off
/// The elementwise operations, with PyTorch's meanings.
enum class Op : std::uint8_t {
  neg, abs, exp, log, sqrt, rsqrt, tanh, sigmoid, relu, silu, gelu, gelu_tanh,
  add, sub, mul, div, pow, maximum, minimum, eq, ne, lt, le, gt, ge,
  where,
};
// clang-format on

/// A formula over numbered inputs. It belongs to no dtype, shape or device.
class Expr {
 public:
  static Expr input(int index);

  template <std::convertible_to<Scalar> Number>
  Expr(Number constant) : Expr(from_scalar(constant)) {}

  Expr(Op op, const std::vector<Expr>& arguments);

  /// Converts, and rounds, as copy does.
  Expr to(DType dtype) const;

  /// This·factor + bias, computed as scale does.
  Expr scaled(const Expr& factor, const Expr& bias) const;

  struct Node;  ///< Internal.
  const Node& node() const { return *node_; }

 private:
  explicit Expr(std::shared_ptr<const Node> node) : node_(std::move(node)) {}
  static Expr from_scalar(Scalar constant);

  std::shared_ptr<const Node> node_;
};

struct TensorSpec {
  DType dtype;
  Dims sizes;
};

/// Expressions that are computed together in one pass over memory. Half-precision values are kept
/// in float32 until they are stored. Threads may share one object.
class Fused {
 public:
  explicit Fused(const std::vector<Expr>& outputs);

  /// The dtype and shape of each output for these inputs.
  std::vector<TensorSpec> results(const std::vector<Operand>& inputs) const;

  /// An output may have any dtype of its result's kind or a higher one: bool < integer < float.
  void operator()(const std::vector<Operand>& inputs, const std::vector<TensorView>& outputs,
                  Context& context = default_context()) const;

  struct Graph;  ///< Internal.
  const Graph& graph() const { return *graph_; }

 private:
  std::shared_ptr<const Graph> graph_;
};

}  // namespace tilewright
