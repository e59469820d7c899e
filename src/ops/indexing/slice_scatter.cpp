// select_scatter and slice_scatter: two copies, so every back end has them.

#include "ops/arguments.hpp"
#include "tilewright/copy.hpp"
#include "tilewright/indexing.hpp"

namespace tilewright {
namespace {

int check_tensors(Arguments& check, const TensorView& x, const TensorView& src, int64_t dim,
                  const TensorView& out) {
  check.input("x", x);
  check.input("src", src);
  check.output("out", out, x.dtype, x.sizes);
  return check.axis(dim, x.rank());
}

void replace_part(const Arguments& check, const TensorView& x, const TensorView& src,
                  const TensorView& out, const TensorView& part, Context& context) {
  check.sizes("src", src, part.sizes);
  if (!same_elements(x, out) && may_overlap(src, out)) {
    check.fail("src must not overlap out, unless out is x");
  }
  copy(x, out, context);
  copy(src, part, context);
}

}  // namespace

void select_scatter(const TensorView& x, const TensorView& src, int64_t dim, int64_t index,
                    const TensorView& out, Context& context) {
  Arguments check("select_scatter");
  const int axis = check_tensors(check, x, src, dim, out);
  const int64_t size = x.sizes[axis];
  if (index < -size || index >= size) {
    check.fail<IndexError>("index ", index, " is out of range for size ", size);
  }
  replace_part(check, x, src, out, select(out, axis, index < 0 ? index + size : index), context);
}

void slice_scatter(const TensorView& x, const TensorView& src, int64_t dim, const Slice& part,
                   const TensorView& out, Context& context) {
  Arguments check("slice_scatter");
  const int axis = check_tensors(check, x, src, dim, out);
  if (part.step < 1) check.fail("step must be positive, got ", part.step);
  const int64_t size = x.sizes[axis];
  const auto resolve = [size](int64_t end) {
    return std::clamp<int64_t>(end < 0 ? end + size : end, 0, size);
  };
  const Range range{resolve(part.start.value_or(0)), resolve(part.end.value_or(size))};
  const int64_t count = range.empty() ? 0 : (range.size() - 1) / part.step + 1;
  replace_part(check, x, src, out, slice(out, axis, range.begin, count, part.step), context);
}

}  // namespace tilewright
