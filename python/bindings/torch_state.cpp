#include "torch_state.hpp"

#include "torch_abi.hpp"

namespace tilewright::python::torch {

State::State(nb::handle torch)
    : native_(find_native(torch)),
      includes_key_(torch.attr("_C").attr("_dispatch_tls_is_dispatch_key_included")),
      increment_version_(torch.attr("autograd").attr("graph").attr("increment_version")) {
  constexpr std::array kNames{"Python", "PreDispatch", "Tracer", "FuncTorchDynamicLayerFrontMode"};
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    observer_keys_[i] = torch.attr("_C").attr("_parse_dispatch_key")(kNames[i]);
    // A release without one of these observers has no key for it.
    if (observer_keys_[i].is_none()) observer_keys_[i] = observer_keys_[0];
    observer_codes_[i] = nb::cast<std::uint16_t>(nb::int_(observer_keys_[i]));
  }
}

State::Native::Tensor& State::unwrap(nb::handle tensor) {
  return *reinterpret_cast<Native::Tensor*>(tensor.ptr() + 1);
}

std::optional<State::Native> State::find_native(nb::handle torch) {
  Native native{};
  const bool has_all =
      find("_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE", native.includes_key) &&
      find("_ZNK3c1010TensorImpl13requires_gradEv", native.requires_grad) &&
      find("_ZN2at6native6is_negERKNS_6TensorE", native.is_neg) &&
      find("_ZN2at6native12is_inferenceERKNS_6TensorE", native.is_inference) &&
      find("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE", native.bump_version);
  // The at::Tensor must follow the Python object's header.
  const nb::object no_modes = torch.attr("_C").attr("_DisableTorchDispatch")();
  no_modes.attr("__enter__")();
  const nb::object probe = torch.attr("Tensor")();
  no_modes.attr("__exit__")(nb::none(), nb::none(), nb::none());
  const bool is_first = unwrap(probe) == PyLong_AsVoidPtr(probe.attr("_cdata").ptr());
  return has_all && is_first ? std::optional(native) : std::nullopt;
}

bool State::is_observed() const {
  if (native_) return std::ranges::any_of(observer_codes_, native_->includes_key);
  return std::ranges::any_of(observer_keys_,
                             [this](nb::handle key) { return includes_key_(key).is(Py_True); });
}

bool State::requires_grad(nb::handle tensor) const {
  if (native_) return native_->requires_grad(unwrap(tensor));
  return tensor.attr("requires_grad").is(Py_True);
}

bool State::is_negated(nb::handle tensor) const {
  return native_ ? native_->is_neg(unwrap(tensor)) : tensor.attr("is_neg")().is(Py_True);
}

void State::mark_written(nb::handle tensor) const {
  if (!native_) {
    increment_version_(tensor);
  } else if (!native_->is_inference(unwrap(tensor))) {
    native_->bump_version(unwrap(tensor));
  }
}

}  // namespace tilewright::python::torch
