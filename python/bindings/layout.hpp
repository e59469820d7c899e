// A Layout is a tensor without data. An op that is given Layouts is planned but not run, and its
// results are Layouts too. PyTorch's fake kernels ask the plans that way.
#pragma once

#include <vector>

#include "frameworks.hpp"
#include "ops/step.hpp"

namespace tilewright::python {

bool is_layout(nb::handle object);
// The view's storage only tells one argument from another.
TensorView view_of_layout(nb::handle layout);
nb::object layout_of(const Result& result);

Dims to_dims(const std::vector<int64_t>& values);
nb::tuple to_tuple(const Dims& dims);

}  // namespace tilewright::python
