#include "tilewright/copy.hpp"

#include "ops/elementwise/call.hpp"

namespace tilewright {
namespace {

// The shape in which src gives a value for each of out's.
Dims source_shape(Arguments& check, const TensorView& src, const TensorView& out) {
  if (!is_quantized(src.dtype) && !is_quantized(out.dtype)) return out.sizes;
  check.input("src", src);
  check.narrow_or_quantized("src", src);
  check.narrow_or_quantized("out", out);
  if (src.rank() == 0 || out.rank() == 0 || row_length(src) != row_length(out)) {
    check.fail("src and out must have rows of the same length, with ",
               std::max(values_in(src.dtype), values_in(out.dtype)), " values in a block, got ",
               src.dtype, src.sizes, " and ", out.dtype, out.sizes);
  }
  return append(drop_last(out.sizes, 1), {src.sizes[src.rank() - 1]});
}

}  // namespace

void copy(const TensorView& src, const TensorView& out, Context& context) {
  Arguments check("copy", Quantized::allowed);
  check.output("out", out, out.dtype, out.sizes);
  const TensorView source = check.broadcast("src", src, source_shape(check, src, out));
  const Backend& backend = check.backend();
  if (element_count(out.sizes) == 0) return;
  const bool overlaps = may_overlap(source, out);
  if (overlaps && src.dtype == out.dtype && same_elements(source, out)) return;
  backend.copy.run({source, out, overlaps}, context);
}

DType scale_dtype(DType x, Scalar factor, Scalar bias) {
  ValueType type = promote({x, Strength::tensor}, {factor.dtype(), Strength::number});
  if (bias.real() != 0) type = promote(type, {bias.dtype(), Strength::number});
  return type.dtype;
}

void scale(const TensorView& x, Scalar factor, Scalar bias, const TensorView& out,
           Context& context) {
  // Integers are widened first, so that the product neither wraps nor loses digits that out holds.
  DType wide = compute_type(x.dtype);
  if (!is_floating(x.dtype)) {
    const bool stays_whole = !is_floating(scale_dtype(x.dtype, factor, bias));
    wide = stays_whole ? DType::i64 : is_floating(out.dtype) ? DType::f32 : DType::f64;
  }
  if (out.dtype == DType::f64) wide = DType::f64;

  using Kind = GraphNode::Kind;
  const std::array<GraphNode, 6> nodes{{{Kind::input, {}, {}, {0}, {}},
                                        {Kind::cast, {}, wide, {0}, {}},
                                        {Kind::constant, {}, {}, {}, factor},
                                        {Kind::apply, Op::mul, {}, {1, 2}, {}},
                                        {Kind::constant, {}, {}, {}, bias},
                                        {Kind::apply, Op::add, {}, {3, 4}, {}}}};
  const int result = bias.real() != 0 ? 5 : 3;
  const Operand input = x;
  ElementwiseCall("scale", nodes, {&result, 1}, {&input, 1}).run({&out, 1}, context, true);
}

}  // namespace tilewright
