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
// An array of the numbers in a nested list. With no numbers to go by, it holds integers.
nb::object from_list(nb::handle list, bool as_floats);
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
// The bytes of a fresh, row-major tensor of blocks.
TensorView as_bytes(const TensorView& blocks);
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
// Thrown for a call that has to go through PyTorch's dispatcher, as a custom op: something watches
// it, or a tensor is only a wrapper.
struct MustBeRecorded {};

// Autograd's state during one call.
class Autograd {
 public:
  Autograd();
  // Whether the tensor requires grad, and that is enabled. It refuses a forward-mode tangent.
  bool tracks(Name name, nb::handle tensor) const;

 private:
  bool has_dual_level_;
};

bool is_tensor(nb::handle object);
// Of no subclass.
bool is_plain_tensor(nb::handle object);
// A SymInt, or the like.
bool is_symbolic(nb::handle object);
// Whether a tracer, a transform or a dispatch mode expects to see every op.
bool is_observed();
// A wrapper is refused, unless the call `may_be_recorded`.
TensorView view(Name name, nb::handle tensor, bool is_output, bool may_be_recorded,
                nb::object& owner);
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
// Its size, even in a forked child, or 0. Likewise.
int thread_count();
}  // namespace torch

}  // namespace tilewright::python
