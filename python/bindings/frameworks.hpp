// Views of other libraries' tensors, and new tensors of their kinds.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>
#include <string_view>

#include "core/text.hpp"
#include "dlpack.hpp"
#include "tilewright/memory.hpp"

namespace tilewright::python {

namespace nb = nanobind;

inline constexpr std::array kDTypes{DType::f32, DType::f16,    DType::bf16, DType::i64,
                                    DType::i32, DType::f64,    DType::i16,  DType::i8,
                                    DType::u8,  DType::boolean};

// A tensor requires grad. Ops that have a gradient catch this and go through autograd.
struct GradientError : NotImplementedError {
  using NotImplementedError::NotImplementedError;
};

// An argument of an op, for error messages.
struct Name {
  std::string_view op;
  std::string_view argument;

  template <class ErrorType, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    tilewright::fail<ErrorType>(op, argument, parts...);
  }
};

// Every view() may store in `owner` an object that must outlive the view. Every create() makes a
// tensor with a view's layout: in new memory, or in the view's if an `owner` keeps that alive.

namespace numpy {
void initialise();
bool is_array(nb::handle object);
bool is_scalar(nb::handle object);
TensorView view(Name name, nb::handle array);
nb::object create(const TensorView& layout, nb::handle owner);
}  // namespace numpy

namespace owned {
struct Tensor {
  tilewright::Tensor memory;
  TensorView view;
};
bool is_tensor(nb::handle object);
nb::object create(const TensorView& layout);
}  // namespace owned

namespace quantized {
bool is_quantized(nb::handle object);
nb::object bytes_of(nb::handle object);
TensorView view(Name name, nb::handle object, TensorView bytes);
}  // namespace quantized

namespace dlpack {
TensorView view(Name name, const Tensor& tensor);
TensorView view_capsule(Name name, nb::handle capsule);
TensorView view(Name name, nb::handle object, nb::object& owner);
nb::tuple device_of(Device device);
// The `from_dlpack` function of the object's library, or None.
nb::object importer_for(nb::handle object);
// An object with `__dlpack__` for memory that `owner` keeps alive.
nb::object export_view(const TensorView& view, nb::handle owner);
}  // namespace dlpack

// PyTorch is never imported or linked here. It is used once the program has imported it.
namespace torch {
// While one lives, this thread's calls are PyTorch's own kernels. Autograd has seen their
// arguments, and their results must own their memory.
struct BelowAutograd {
  BelowAutograd() { is_active = true; }
  ~BelowAutograd() { is_active = false; }
  inline static thread_local bool is_active = false;
};

bool is_tensor(nb::handle object);
TensorView view(Name name, nb::handle tensor, bool is_output, nb::object& owner);
nb::object create(const TensorView& layout, nb::handle owner);
void* data_of(nb::handle tensor);
// The cudaStream_t that PyTorch's ops on a device go to now, or null.
void* current_stream(Device device);
// Tells autograd that a tensor was changed in place.
void mark_written(nb::handle tensor);
// Finds PyTorch if it has been imported since the last call.
void look_for_module();
// PyTorch's thread pool, or null. It needs no GIL.
Executor* executor();
}  // namespace torch

}  // namespace tilewright::python
