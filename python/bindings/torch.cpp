#include "call.hpp"
#include "core/view.hpp"
#include "layout.hpp"
#include "torch_abi.hpp"
#include "torch_state.hpp"

namespace tilewright::python::torch {
namespace {

nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

struct Module {
  explicit Module(nb::handle module) : torch(nb::borrow(module)) {
    for (const DType dtype : kDTypes)
      dtypes[static_cast<int>(dtype)] = torch.attr(concat(dtype).c_str());
    const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
      const auto* table = static_cast<const dlpack::ExchangeTable*>(
          PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
      if (table->major == 1) describe = table->describe;
    }
  }

  nb::object torch;
  State state{torch};
  nb::object tensor_type = torch.attr("Tensor");
  nb::object empty_strided = torch.attr("empty_strided");
  nb::object is_grad_enabled = torch.attr("is_grad_enabled");
  nb::object forward_ad = torch.attr("autograd").attr("forward_ad");
  nb::object to_dlpack = torch.attr("utils").attr("dlpack").attr("to_dlpack");
  nb::object from_dlpack = torch.attr("from_dlpack");
  nb::object cpu = torch.attr("device")("cpu");
  nb::object symbolic_types =
      nb::make_tuple(torch.attr("SymInt"), torch.attr("SymFloat"), torch.attr("SymBool"));
  nb::object torch_dispatch = interned("__torch_dispatch__");
  nb::object no_dispatch = tensor_type.attr(torch_dispatch);
  nb::object current_level = interned("_current_level");
  nb::object storage_offset = interned("storage_offset");
  std::array<nb::object, kDTypes.size()> dtypes;
  decltype(dlpack::ExchangeTable::describe) describe = nullptr;
};

const Module* module = nullptr;  // Never freed: the interpreter may be gone by then.

// Whether the tensor stands for another one, which the dispatcher would unwrap.
bool is_wrapper(nb::handle tensor) {
  return module->torch.attr("_C")
             .attr("_functorch")
             .attr("is_functorch_wrapped_tensor")(tensor)
             .is(Py_True) ||
         module->torch.attr("_is_functional_tensor")(tensor).is(Py_True);
}

// A tensor whose storage has no memory gives its offset as its address.
bool lacks_memory(nb::handle tensor, const TensorView& view) {
  constexpr std::intptr_t kBeyondAnyOffset = std::intptr_t{1} << 42;
  const auto address = reinterpret_cast<std::intptr_t>(view.storage);
  return address < kBeyondAnyOffset && element_count(view.sizes) > 0 &&
         address == nb::cast<int64_t>(tensor.attr(module->storage_offset)()) * size_of(view.dtype);
}

[[noreturn]] void refuse_tensor(Name name, nb::handle tensor, bool may_be_recorded,
                                std::string_view reason) {
  if (may_be_recorded && is_wrapper(tensor)) throw MustBeRecorded();
  name.fail<TypeError>(" must be a dense tensor with data: ", reason.substr(0, reason.find('\n')));
}

TensorView describe_or_refuse(Name name, nb::handle tensor, bool may_be_recorded,
                              nb::object& owner) {
  try {
    if (module->describe == nullptr) {
      owner = module->to_dlpack(tensor.attr("detach")());
      return dlpack::view_capsule(name, owner);
    }
    dlpack::Tensor described;
    if (module->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
    return dlpack::view(name, described);
  } catch (const nb::python_error& error) {
    refuse_tensor(name, tensor, may_be_recorded, nb::str(error.value()).c_str());
  }
}

}  // namespace

void look_for_module() {
  if (module != nullptr) return;
  static PyObject* const name = PyUnicode_InternFromString("torch");
  const nb::object torch = nb::borrow(PyDict_GetItem(PyImport_GetModuleDict(), name));
  if (!torch.is_valid() || !nb::hasattr(torch, "compile")) return;
  // Another thread may be half-way through the import.
  const nb::object spec = nb::getattr(torch, "__spec__", nb::none());
  if (nb::getattr(spec, "_initializing", nb::none()).is(Py_True)) return;
  module = new Module(torch);
  bind_stable_interface();
}

bool is_tensor(nb::handle object) {
  return module != nullptr && PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(
                                                                   module->tensor_type.ptr()));
}

bool is_plain_tensor(nb::handle object) {
  return module != nullptr && object.type().is(module->tensor_type);
}

bool is_symbolic(nb::handle object) {
  return module != nullptr && nb::isinstance(object, module->symbolic_types);
}

bool is_observed() { return module->state.is_observed(); }

Autograd::Autograd()
    : has_dual_level_(nb::cast<int>(module->forward_ad.attr(module->current_level)) >= 0) {}

bool Autograd::tracks(Name name, nb::handle tensor) const {
  if (has_dual_level_ &&
      !module->forward_ad.attr("unpack_dual")(tensor).attr("tangent").is_none()) {
    name.fail<NotImplementedError>(" has a forward-mode tangent, which no op carries");
  }
  return module->state.requires_grad(tensor) && module->is_grad_enabled().is(Py_True);
}

TensorView view(Name name, nb::handle tensor, bool is_output, bool may_be_recorded,
                nb::object& owner) {
  if (!is_plain_tensor(tensor) &&
      !tensor.type().attr(module->torch_dispatch).is(module->no_dispatch)) {
    if (may_be_recorded) throw MustBeRecorded();
    name.fail<TypeError>(" must be a dense tensor with data, got ", nb::inst_name(tensor).c_str());
  }
  if (module->state.is_negated(tensor)) {
    if (is_output) name.fail<ValueError>(" must not be a lazily negated view");
    tensor = owner = tensor.attr("resolve_neg")();
  }
  const nb::object held = owner;  // `owner` may be replaced.
  TensorView result = describe_or_refuse(name, tensor, may_be_recorded, owner);
  if (lacks_memory(tensor, result)) {
    if (is_output || !tensor.attr("_is_zerotensor")().is(Py_True)) {
      refuse_tensor(name, tensor, may_be_recorded, "it has none");
    }
    const nb::object zeros = owner = tensor.attr("clone")();
    result = describe_or_refuse(name, zeros, false, owner);
  }
  return result;
}

nb::object create(const TensorView& layout, nb::handle owner) {
  if (owner.is_valid()) return module->from_dlpack(dlpack::export_view(layout, owner));
  // That interface prints its errors, so it is given only what will hardly fail.
  if (layout.device == Device{} && element_count(layout.sizes) < 1 << 20) {
    if (nb::object fresh = allocate_directly(layout); fresh.is_valid()) return fresh;
  }
  try {
    return module->empty_strided(to_tuple(layout.sizes), to_tuple(layout.strides),
                                 nb::arg("dtype") = module->dtypes[static_cast<int>(layout.dtype)],
                                 nb::arg("device") = layout.device == Device{}
                                                         ? module->cpu
                                                         : nb::cast(name_of(layout.device)));
  } catch (const nb::python_error& error) {
    // PyTorch's CPU allocator raises a plain RuntimeError.
    const std::string reason = nb::str(error.value()).c_str();
    if (reason.find("can't allocate memory") != std::string::npos) throw std::bad_alloc();
    throw;
  }
}

void* data_of(nb::handle tensor) {
  dlpack::Tensor described;
  if (module->describe == nullptr) return PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr());
  if (module->describe(tensor.ptr(), &described) != 0) throw nb::python_error();
  return static_cast<std::byte*>(described.data) + described.byte_offset;
}

void* current_stream(Device device) {
  if (module == nullptr || device.kind != Device::Kind::cuda) return nullptr;
  const nb::module_ torch = nb::module_::import_("torch");
  if (!torch.attr("cuda").attr("is_initialized")().is(Py_True)) return nullptr;
  return PyLong_AsVoidPtr(torch.attr("_C").attr("_cuda_getCurrentRawStream")(device.index).ptr());
}

void mark_written(nb::handle tensor) { module->state.mark_written(tensor); }

}  // namespace tilewright::python::torch
