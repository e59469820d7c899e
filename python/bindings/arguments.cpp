// How a Call reads its arguments.

#include "call.hpp"
#include "core/element.hpp"
#include "layout.hpp"

namespace tilewright::python {

TensorView Call::view_of_torch(Name name, nb::handle tensor, bool is_output) {
  const bool is_above_autograd = caller_ == Caller::user;
  if (is_above_autograd && !autograd_) {
    if (torch::is_observed()) throw torch::MustBeRecorded();
    autograd_.emplace();
  }
  nb::object owner;
  TensorView view = torch::view(name, tensor, is_output, is_above_autograd, owner);
  if (owner.is_valid()) owners_.push_back(std::move(owner));
  if (is_above_autograd && autograd_->tracks(name, tensor)) {
    if (!allows_gradients_) {
      name.fail<NotImplementedError>(
          " requires grad, and this op has no gradient: detach it, or use torch.no_grad()");
    }
    needs_gradient_ = true;
  }
  if (view.device != Device{}) stream_ = torch::current_stream(view.device);
  return view;
}

TensorView Call::view_of_owned(nb::handle tensor) {
  const TensorView& view = nb::cast<owned::Tensor&>(tensor).view;
  if (view.device.kind == Device::Kind::cuda && owned_device_ != view.device) {
    owned_device_ = view.device;
    stream_ = torch::current_stream(view.device);  // PyTorch may share it through DLPack.
  }
  return view;
}

TensorView Call::view_of(std::string_view name, nb::handle object, bool is_output) {
  if (torch::is_tensor(object)) return view_of_torch({op_, name}, object, is_output);
  if (numpy::is_array(object)) return numpy::view({op_, name}, object);
  if (owned::is_tensor(object)) return view_of_owned(object);
  if (is_layout(object)) {
    is_dry_ |= first_.is(object);
    if (!is_dry_) fail<TypeError>(name, " is a Layout, so the first tensor must be one too");
    return view_of_layout(object);
  }
  if (quantized::is_quantized(object)) {
    const nb::handle bytes = owners_.emplace_back(quantized::bytes_of(object));
    if (first_.is(object)) first_ = bytes;
    return quantized::view({op_, name}, object, view_of(name, bytes, is_output));
  }
  if (caller_ == Caller::user && torch::is_symbolic(object)) throw torch::MustBeRecorded();
  const TensorView view = dlpack::view({op_, name}, object, owners_.emplace_back());
  if (view.device != Device{}) foreign_device_ = view.device;
  return view;
}

TensorView Call::input(std::string_view name, nb::handle object) {
  const bool is_first = !first_.is_valid();
  if (is_first) first_ = object;
  TensorView view = view_of(name, object, false);
  if (is_first) device_ = view.device;
  return view;
}

std::optional<TensorView> Call::optional_input(std::string_view name, nb::handle object) {
  return object.is_none() ? std::nullopt : std::optional(input(name, object));
}

TensorView Call::listed(std::string_view name, nb::handle object, bool as_floats) {
  if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
    object = owners_.emplace_back(numpy::from_list(object, as_floats));
  }
  return input(name, object);
}

Weights Call::weights(std::string_view name, nb::handle object) {
  if (numpy::is_array(object) || torch::is_tensor(object) ||
      !nb::hasattr(object.type(), "_panel_columns")) {
    return input(name, object);
  }
  return {input(name, owners_.emplace_back(object.attr("_stored"))),
          nb::cast<int>(object.attr("_panel_columns"))};
}

TensorView Call::target(std::string_view name, nb::handle object) {
  targets_.at(target_count_++) = object.ptr();
  return view_of(name, object, true);
}

std::optional<Scalar> to_scalar(std::string_view op, nb::handle object) {
  if (PyBool_Check(object.ptr())) return object.is(Py_True);
  if (PyLong_Check(object.ptr())) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
    if (overflow != 0) fail<ValueError>(op, "an integer must fit in int64, got a larger one");
    return value;
  }
  if (PyFloat_CheckExact(object.ptr())) return PyFloat_AS_DOUBLE(object.ptr());
  if (numpy::is_scalar(object)) return to_scalar(op, object.attr("item")());
  return std::nullopt;
}

Operand Call::operand(std::string_view name, nb::handle object) {
  if (!torch::is_plain_tensor(object) && !numpy::is_array(object)) {
    if (const auto number = to_scalar(op_, object)) return *number;
  }
  return input(name, object);
}

Scalar Call::scalar(std::string_view name, nb::handle object) const {
  const auto number = to_scalar(op_, object);
  if (!number) {
    fail<TypeError>(name, " must be a plain number, got ", nb::inst_name(object).c_str());
  }
  return *number;
}

double Call::real(std::string_view name, nb::handle object) const {
  if (PyFloat_Check(object.ptr())) return PyFloat_AS_DOUBLE(object.ptr());
  if (!nb::hasattr(object, "__float__") ||
      nb::getattr(object, "requires_grad", nb::none()).is(Py_True)) {
    fail<TypeError>(name, " must be a plain number, got ", nb::repr(object).c_str());
  }
  return PyFloat_AS_DOUBLE(nb::float_(object).ptr());
}

int64_t Call::integer(std::string_view name, nb::handle object) const {
  const nb::object whole = nb::steal(PyNumber_Index(object.ptr()));
  if (!whole.is_valid()) {
    const nb::python_error error;
    fail<TypeError>(name, " must be an integer, got ", nb::repr(object).c_str());
  }
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(whole.ptr(), &overflow);
  return overflow == 0 ? value : overflow > 0 ? INT64_MAX : INT64_MIN;
}

std::optional<int64_t> Call::optional_integer(std::string_view name, nb::handle object) const {
  return object.is_none() ? std::nullopt : std::optional(integer(name, object));
}

int Call::position_of(std::string_view name, nb::handle object,
                      std::initializer_list<std::string_view> names) const {
  std::string_view given;
  if (object.is_none() || (nb::try_cast(object, given) && !given.empty())) {
    const auto* found = std::ranges::find(names, given);
    if (found != names.end()) return static_cast<int>(found - names.begin());
  }
  std::string choices;
  for (const std::string_view each : names) {
    choices += concat(choices.empty() ? "" : ", ", each.empty() ? "None" : concat("'", each, "'"));
  }
  fail<ValueError>(name, " must be one of (", choices, "), got ", nb::repr(object).c_str());
}

DType dtype_named(std::string_view op, nb::handle name) {
  std::string_view given;
  if (nb::try_cast(name, given)) {
    for (int code = 0; is_known(static_cast<DType>(code)); ++code) {
      if (name_of(static_cast<DType>(code)) == given) return static_cast<DType>(code);
    }
  }
  fail<TypeError>(op, "expected the name of a dtype, got ", nb::repr(name).c_str());
}

}  // namespace tilewright::python
