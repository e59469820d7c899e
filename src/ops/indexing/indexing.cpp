#include "core/convert.hpp"
#include "ops/arguments.hpp"
#include "ops/indexing/problem.hpp"

namespace tilewright {
namespace {

TensorView at_least_1d(const TensorView& view) {
  return view.rank() == 0 ? unsqueeze(view, 0) : view;
}

int check_table_and_index(Arguments& check, const TensorView& x, int64_t dim,
                          const TensorView& index) {
  check.input("x", x);
  check.input("index", index);
  check.index_dtype("index", index);
  return check.axis(dim, std::max(x.rank(), 1));
}

// The corner of `view` that the index covers. Along `dim`, if it is not negative, all is kept.
TensorView corner(const Arguments& check, std::string_view name, TensorView view,
                  const TensorView& index, int dim) {
  if (element_count(index.sizes) == 0) return view;
  if (view.rank() != index.rank()) {
    check.fail("index must have the ", view.rank(), " dimensions of ", name, ", got ", index.sizes);
  }
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (axis == dim) continue;
    if (index.sizes[axis] > view.sizes[axis]) {
      check.fail("index must be no larger than ", name, " ", view.sizes, " along axis ", axis,
                 ", got ", index.sizes);
    }
    view.sizes[axis] = index.sizes[axis];
  }
  return view;
}

// The shape of the slices that a 1-D index names.
Dims shape_of_slices(const Arguments& check, const TensorView& x, int dim,
                     const TensorView& index) {
  if (index.rank() > 1) check.fail("index must have at most one dimension, got ", index.sizes);
  Dims sizes = x.sizes;
  if (x.rank() > 0) {
    sizes[dim] = element_count(index.sizes);
  } else if (element_count(index.sizes) != 1) {
    check.fail("index must have one element if x has no dimensions, got ", index.sizes);
  }
  return sizes;
}

// A 1-D index, repeated along the other axes of `sizes`.
TensorView spread(TensorView index, int dim, const Dims& sizes) {
  const int64_t stride = index.rank() == 0 ? 0 : index.strides[0];
  index.sizes = index.strides = sizes;
  std::ranges::fill(index.strides, 0);
  index.strides[dim] = stride;
  return index;
}

void run_gather(const Arguments& check, const IndexedAccess& access, const TensorView& index,
                bool out_is_fresh, Context& context) {
  const Backend& backend = check.backend();
  if (element_count(access.values.sizes) == 0) return;
  const bool overlaps =
      may_overlap(access.values, access.table) || may_overlap(access.values, index);
  backend.gather.run(
      {access, {check.op(), index, access.table.sizes[access.dim]}, overlaps, out_is_fresh},
      context);
}

void gather_elements(const TensorView& x, int64_t dim, const TensorView& index,
                     const TensorView& out, bool out_is_fresh, Context& context) {
  Arguments check("gather");
  const int axis = check_table_and_index(check, x, dim, index);
  const TensorView indices = at_least_1d(index);
  const TensorView table = corner(check, "x", at_least_1d(x), indices, axis);
  check.output("out", out, x.dtype, index.sizes);
  run_gather(check, {table, indices, at_least_1d(out), axis}, index, out_is_fresh, context);
}

void run_scatter(const Arguments& check, const TensorView& x, const IndexedAccess& access,
                 const TensorView& index, Reduce reduce, Context& context) {
  const bool overlaps =
      may_overlap(access.table, access.values) || may_overlap(access.table, index);
  check.backend().scatter.run({access,
                               {check.op(), index, access.table.sizes[access.dim]},
                               at_least_1d(x),
                               reduce,
                               overlaps},
                              context);
}

void scatter_slices(std::string_view op, const TensorView& x, int64_t dim, const TensorView& index,
                    const TensorView& src, const TensorView& out, Reduce reduce, Context& context) {
  Arguments check(op);
  const int axis = check_table_and_index(check, x, dim, index);
  check.input("src", src);
  check.dtype("src", src, x.dtype);
  const Dims sizes = shape_of_slices(check, x, axis, index);
  const TensorView values = at_least_1d(src);
  check.sizes("src", values, x.rank() == 0 ? Dims{1} : sizes);
  check.output("out", out, x.dtype, x.sizes);
  run_scatter(check, x, {at_least_1d(out), spread(index, axis, values.sizes), values, axis}, index,
              reduce, context);
}

}  // namespace

void gather(const TensorView& x, int64_t dim, const TensorView& index, const TensorView& out,
            Context& context) {
  gather_elements(x, dim, index, out, false, context);
}

void gather_fresh(const TensorView& x, int64_t dim, const TensorView& index, const TensorView& out,
                  Context& context) {
  gather_elements(x, dim, index, out, true, context);
}

Dims index_select_shape(const TensorView& x, int64_t dim, const TensorView& index) {
  Arguments check("index_select");
  return shape_of_slices(check, x, check_table_and_index(check, x, dim, index), index);
}

void index_select(const TensorView& x, int64_t dim, const TensorView& index, const TensorView& out,
                  Context& context) {
  Arguments check("index_select");
  const int axis = check_table_and_index(check, x, dim, index);
  check.output("out", out, x.dtype, shape_of_slices(check, x, axis, index));
  const TensorView values = at_least_1d(out);
  run_gather(check, {at_least_1d(x), spread(index, axis, values.sizes), values, axis}, index, false,
             context);
}

void scatter(const TensorView& x, int64_t dim, const TensorView& index, const Operand& src,
             const TensorView& out, Reduce reduce, Context& context) {
  Arguments check("scatter");
  const int axis = check_table_and_index(check, x, dim, index);
  if (reduce > Reduce::amax) check.fail("reduce must be a Reduce, got ", static_cast<int>(reduce));
  if (reduce == Reduce::mean && x.dtype == DType::boolean)
    check.fail<TypeError>("a mean needs numbers, got bool");
  const TensorView indices = at_least_1d(index);
  corner(check, "x", at_least_1d(x), indices, axis);

  TensorView values;
  int64_t element = 0;
  if (const auto* tensor = std::get_if<TensorView>(&src)) {
    check.input("src", *tensor);
    check.dtype("src", *tensor, x.dtype);
    values = corner(check, "src", at_least_1d(*tensor), indices, -1);
  } else {
    const Scalar number = std::get<Scalar>(src);
    const bool is_integer = !is_floating(x.dtype) && x.dtype != DType::boolean;
    if (is_integer && round_scalar(number, x.dtype).real() != std::trunc(number.real())) {
      check.fail("src must fit in ", x.dtype, ", got ", number.real());
    }
    write_scalar(&element, x.dtype, number);
    values = broadcast_to(view(&element, x.dtype, {}), indices.sizes);
  }
  check.output("out", out, x.dtype, x.sizes);
  run_scatter(check, x, {at_least_1d(out), indices, values, axis}, index, reduce, context);
}

void index_copy(const TensorView& x, int64_t dim, const TensorView& index, const TensorView& src,
                const TensorView& out, Context& context) {
  scatter_slices("index_copy", x, dim, index, src, out, Reduce::none, context);
}

void index_add(const TensorView& x, int64_t dim, const TensorView& index, const TensorView& src,
               const TensorView& out, Context& context) {
  scatter_slices("index_add", x, dim, index, src, out, Reduce::sum, context);
}

}  // namespace tilewright
