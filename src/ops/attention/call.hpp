// The checks that attention and its backward share.
#pragma once

#include "ops/arguments.hpp"
#include "ops/attention/problem.hpp"
#include "ops/step.hpp"

namespace tilewright {

// Builds a problem from a call's inputs. The results are left to the caller.
class AttentionCall {
 public:
  // Checks only what decides the result's shape.
  AttentionCall(Arguments& arguments, const TensorView& q, const TensorView& k, const TensorView& v,
                const AttentionOptions& options);

  void read_options(const AttentionOptions& options);

  // Each gives the problem's form of a checked tensor that is shaped like some argument.
  TensorView like_rows(const TensorView& view) const;
  TensorView like_lse(const TensorView& view) const;
  TensorView like_keys(const TensorView& view) const;
  TensorView like_scores(std::string_view name, const TensorView& view);
  TensorView like_heads(std::string_view name, const TensorView& view);

  Arguments& check;
  AttentionProblem problem;
  Shape shape;  // The result's.

 private:
  void check_operand(std::string_view name, const TensorView& view, const TensorView& q);
  void agree_on_sizes(const TensorView& q, const TensorView& k, const TensorView& v);
  void agree_on_batch(const TensorView& q, const TensorView& k, const TensorView& v);
  Shape shape_of_result(const TensorView& q, const TensorView& k, const TensorView& v) const;
  void read_scalars(const AttentionOptions& options);
};

// Lists all that the forward pass reads.
void list_inputs(Step& step, AttentionProblem& problem);

}  // namespace tilewright
