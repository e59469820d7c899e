#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "frameworks.hpp"
#include "tilewright/scalar.hpp"

namespace tilewright::python {

// The calling thread's context. It runs on PyTorch's threads once PyTorch is imported.
Context& context();

// Caps the threads of every context; see tilewright.set_num_threads.
void limit_threads(int count);

// Empty unless the object is a Python or NumPy number.
std::optional<Scalar> to_scalar(std::string_view op, nb::handle object);

// A tensor that an op writes, and the Python object that holds it.
struct Result {
  TensorView view;
  nb::object object;
  bool is_fresh;
};

// One call of an op from Python. It keeps alive all that its views point into.
class Call {
 public:
  explicit Call(std::string_view op) : op_(op) { torch::look_for_module(); }

  // The first input decides the kind of fresh results.
  TensorView input(std::string_view name, nb::handle object);
  std::optional<TensorView> optional_input(std::string_view name, nb::handle object);
  Operand operand(std::string_view name, nb::handle object);
  Scalar scalar(std::string_view name, nb::handle object) const;

  // An argument that the op writes.
  Result target(std::string_view name, nb::handle object);

  // `out` itself unless it is None, and otherwise a fresh tensor: row-major, or with these strides.
  Result output(nb::handle out, const Dims& sizes, DType dtype, const Dims* strides = nullptr);

  // A fresh result is like `source` in shape and in the order of its axes.
  Result output_like(nb::handle out, const TensorView& source, DType dtype);

  // Runs op(context) without the GIL.
  template <class Op>
  void run(const Op& op) const {
    const nb::gil_scoped_release release;
    Context& own = context();
    wait_for_foreign_tensors(own, nullptr);
    own.set_stream(stream_);
    op(own);
    wait_for_foreign_tensors(own, stream_);
  }

  // The object to return, once the op has run.
  nb::object finish(const Result& result) const;

  template <class ErrorType, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    tilewright::fail<ErrorType>(op_, parts...);
  }

 private:
  TensorView view_of(std::string_view name, nb::handle object, bool is_output);
  void wait_for_foreign_tensors(Context& own, void* stream) const;

  std::string_view op_;
  nb::handle first_;
  Device device_;           // The first input's.
  Device foreign_device_;   // Of a GPU tensor that is neither PyTorch's nor ours.
  void* stream_ = nullptr;  // PyTorch's, if a CUDA tensor is.
  nb::object importer_;     // Set where fresh results must be handed to a third library.
  std::vector<nb::object> owners_;
};

// Binds a function whose arguments are positional and may all be None, and its twin for the
// PyTorch drop-in.
template <class... Parameters>
void define(nb::module_& module, const char* name, nb::object (*function)(Parameters...)) {
  module.def(name, function, (static_cast<void>(sizeof(Parameters)), nb::arg().none())...);
  module.def_submodule("below_autograd")
      .def(name, function, (static_cast<void>(sizeof(Parameters)), nb::arg().none())...,
           nb::call_guard<torch::BelowAutograd>());
}

}  // namespace tilewright::python
