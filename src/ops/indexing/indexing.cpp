#include "core/convert.hpp"
#include "ops/indexing/plans.hpp"
#include "ops/indexing/problem.hpp"
#include "ops/planner.hpp"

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
Shape shape_of_slices(const Arguments& check, const TensorView& x, int dim,
                      const TensorView& index) {
  if (index.rank() > 1) check.fail("index must have at most one dimension, got ", index.sizes);
  if (x.rank() == 0 && element_count(index.sizes) != 1) {
    check.fail("index must have one element if x has no dimensions, got ", index.sizes);
  }
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != dim) {
      shape = shape.then(x, axis);
    } else {
      shape = index.rank() == 1 ? shape.then(index, 0) : shape.then(1, {});
    }
  }
  return shape;
}

// A 1-D index, repeated along the other axes of `sizes`.
TensorView spread(TensorView index, int dim, const Dims& sizes) {
  const int64_t stride = index.rank() == 0 ? 0 : index.strides[0];
  index.sizes = index.strides = sizes;
  std::ranges::fill(index.strides, 0);
  index.strides[dim] = stride;
  return index;
}

void add_gather(Planner& plan, const IndexedAccess& access, const TensorView& index,
                const Result& result) {
  if (element_count(access.values.sizes) == 0) return;
  const IndexCheck indices{plan.op(), index, access.table.sizes[access.dim]};
  auto& step = plan.add(&Backend::gather, GatherProblem{access, indices, result.is_fresh});
  step.reads("x", step.problem.access.table);
  step.reads("index", step.problem.check.index);
  step.writes(result, step.problem.access.values);
}

struct ScatterWithNumber : ScatterProblem {
  int64_t number = 0;  // Holds the one element of a src that is no tensor.
};

ScatterWithNumber& add_scatter(Planner& plan, const TensorView& x, const IndexedAccess& access,
                               const TensorView& index, Reduce reduce, Order order,
                               const Result& result) {
  const IndexCheck indices{plan.op(), index, access.table.sizes[access.dim]};
  auto& step = plan.add(&Backend::scatter,
                        ScatterWithNumber{{access, indices, at_least_1d(x), reduce, order}});
  step.reads_in_place("x", step.problem.initial);
  step.reads("index", step.problem.check.index);
  step.reads("src", step.problem.access.values);
  step.writes(result, step.problem.access.table);
  return step.problem;
}

void check_fits(const Arguments& check, Scalar number, DType dtype) {
  const bool is_integer = !is_floating(dtype) && dtype != DType::boolean;
  if (is_integer && round_scalar(number, dtype).real() != std::trunc(number.real())) {
    check.fail("src must fit in ", dtype, ", got ", number.real());
  }
}

Plan plan_slices(std::string_view op, const TensorView& x, int64_t dim, const TensorView& index,
                 const TensorView& src, Reduce reduce, Order order, const Out& out,
                 const Context& context) {
  return Planner::make(op, context, [&](Planner& plan) {
    const int axis = check_table_and_index(plan, x, dim, index);
    plan.input("src", src);
    plan.dtype("src", src, x.dtype);
    const Shape slices = shape_of_slices(plan, x, axis, index);
    const TensorView values = at_least_1d(src);
    plan.sizes("src", values, x.rank() == 0 ? Dims{1} : slices.sizes());
    const Result result = plan.result_like("out", out, x);
    add_scatter(plan, x,
                {at_least_1d(result.view), spread(index, axis, values.sizes), values, axis}, index,
                reduce, order, result);
  });
}

}  // namespace

Plan plan_gather(const TensorView& x, int64_t dim, const TensorView& index, const Out& out,
                 const Context& context) {
  return Planner::make("gather", context, [&](Planner& plan) {
    const int axis = check_table_and_index(plan, x, dim, index);
    const TensorView indices = at_least_1d(index);
    const TensorView table = corner(plan, "x", at_least_1d(x), indices, axis);
    const Result result = plan.result("out", out, x.dtype, index);
    add_gather(plan, {table, indices, at_least_1d(result.view), axis}, index, result);
  });
}

Plan plan_index_select(const TensorView& x, int64_t dim, const TensorView& index, const Out& out,
                       const Context& context) {
  return Planner::make("index_select", context, [&](Planner& plan) {
    const int axis = check_table_and_index(plan, x, dim, index);
    const Result result = plan.result("out", out, x.dtype, shape_of_slices(plan, x, axis, index));
    const TensorView values = at_least_1d(result.view);
    add_gather(plan, {at_least_1d(x), spread(index, axis, values.sizes), values, axis}, index,
               result);
  });
}

Plan plan_scatter(const TensorView& x, int64_t dim, const TensorView& index, const Operand& src,
                  Reduce reduce, Order order, const Out& out, const Context& context) {
  return Planner::make("scatter", context, [&](Planner& plan) {
    const int axis = check_table_and_index(plan, x, dim, index);
    if (reduce > Reduce::amax) plan.fail("reduce must be a Reduce, got ", static_cast<int>(reduce));
    if (reduce == Reduce::mean && x.dtype == DType::boolean) {
      plan.fail<TypeError>("a mean needs numbers, got bool");
    }
    const TensorView indices = at_least_1d(index);
    corner(plan, "x", at_least_1d(x), indices, axis);

    TensorView values;
    const auto* number = std::get_if<Scalar>(&src);
    if (number != nullptr) {
      check_fits(plan, *number, x.dtype);
      values = broadcast_to({nullptr, 0, x.dtype, Device{}, {}, {}}, indices.sizes);
    } else {
      const auto& tensor = std::get<TensorView>(src);
      plan.input("src", tensor);
      plan.dtype("src", tensor, x.dtype);
      values = corner(plan, "src", at_least_1d(tensor), indices, -1);
    }
    const Result result = plan.result_like("out", out, x);
    ScatterWithNumber& problem = add_scatter(
        plan, x, {at_least_1d(result.view), indices, values, axis}, index, reduce, order, result);
    if (number == nullptr) return;
    write_scalar(&problem.number, x.dtype, *number);
    problem.access.values.storage = &problem.number;
  });
}

Plan plan_index_copy(const TensorView& x, int64_t dim, const TensorView& index,
                     const TensorView& src, const Out& out, const Context& context) {
  return plan_slices("index_copy", x, dim, index, src, Reduce::none, Order::by_index, out, context);
}

Plan plan_index_add(const TensorView& x, int64_t dim, const TensorView& index,
                    const TensorView& src, Order order, const Out& out, const Context& context) {
  return plan_slices("index_add", x, dim, index, src, Reduce::sum, order, out, context);
}

void gather(const TensorView& x, int64_t dim, const TensorView& index, const TensorView& out,
            Context& context) {
  plan_gather(x, dim, index, out, context).run(context);
}

void index_select(const TensorView& x, int64_t dim, const TensorView& index, const TensorView& out,
                  Context& context) {
  plan_index_select(x, dim, index, out, context).run(context);
}

void scatter(const TensorView& x, int64_t dim, const TensorView& index, const Operand& src,
             const TensorView& out, Reduce reduce, Context& context) {
  plan_scatter(x, dim, index, src, reduce, Order::by_index, out, context).run(context);
}

void scatter_unordered(const TensorView& x, int64_t dim, const TensorView& index,
                       const Operand& src, const TensorView& out, Reduce reduce, Context& context) {
  plan_scatter(x, dim, index, src, reduce, Order::any, out, context).run(context);
}

void index_copy(const TensorView& x, int64_t dim, const TensorView& index, const TensorView& src,
                const TensorView& out, Context& context) {
  plan_index_copy(x, dim, index, src, out, context).run(context);
}

void index_add(const TensorView& x, int64_t dim, const TensorView& index, const TensorView& src,
               const TensorView& out, Context& context) {
  plan_index_add(x, dim, index, src, Order::by_index, out, context).run(context);
}

void index_add_unordered(const TensorView& x, int64_t dim, const TensorView& index,
                         const TensorView& src, const TensorView& out, Context& context) {
  plan_index_add(x, dim, index, src, Order::any, out, context).run(context);
}

}  // namespace tilewright
