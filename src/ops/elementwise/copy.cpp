#include "tilewright/copy.hpp"

#include "ops/elementwise/plans.hpp"
#include "ops/planner.hpp"

namespace tilewright {
namespace {

// The shape in which src gives a value for each of out's.
Dims source_shape(const Arguments& check, const TensorView& src, const TensorView& out) {
  if (!is_quantized(src.dtype) && !is_quantized(out.dtype)) return out.sizes;
  check.narrow_or_quantized("src", src);
  check.narrow_or_quantized("out", out);
  if (src.rank() == 0 || out.rank() == 0 || row_length(src) != row_length(out)) {
    check.fail("src and out must have rows of the same length in values, got ", src.dtype,
               src.sizes, " and ", out.dtype, out.sizes);
  }
  return append(drop_last(out.sizes, 1), {src.sizes[src.rank() - 1]});
}

// The shape that holds a tensor's values in another dtype.
Shape shape_as(const Arguments& check, const TensorView& x, DType dtype) {
  if (values_in(x.dtype) == values_in(dtype)) return x;
  if (x.rank() == 0 || row_length(x) % values_in(dtype) != 0) {
    check.fail("x must have rows of a multiple of ", values_in(dtype), " values, got ", x.sizes);
  }
  return Shape(x).without_last(1).then(row_length(x) / values_in(dtype), {x.storage, x.rank() - 1});
}

void add_conversion(Planner& plan, std::string_view name, const TensorView& source,
                    const Result& result) {
  const Dims shape = source_shape(plan, source, result.view);
  if (!broadcasts_to(source.sizes, shape)) {
    plan.fail(name, " must broadcast to ", shape, ", got ", source.sizes);
  }
  plan.add_copy(name, broadcast_to(source, shape), result, result.view);
}

}  // namespace

Plan plan_copy(const TensorView& src, const Out& out, const Context& context) {
  const auto describe = [&](Planner& plan) {
    plan.input("src", src);
    const TensorView& model = out ? *out : src;
    add_conversion(plan, "src", src, plan.result("out", out, model.dtype, model));
  };
  return Planner::make("copy", context, describe, Quantized::allowed);
}

Plan plan_cast(const TensorView& x, DType dtype, const Out& out, const Context& context) {
  const auto describe = [&](Planner& plan) {
    plan.input("x", x);
    const bool has_blocks = is_quantized(x.dtype) || is_quantized(dtype);
    const std::array like{&x};
    add_conversion(plan, "x", x,
                   plan.result("out", out, dtype, shape_as(plan, x, dtype),
                               std::span(like).first(has_blocks ? 0 : 1)));
  };
  return Planner::make("cast", context, describe, Quantized::allowed);
}

void copy(const TensorView& src, const TensorView& out, Context& context) {
  plan_copy(src, out, context).run(context);
}

}  // namespace tilewright
