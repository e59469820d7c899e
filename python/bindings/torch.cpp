#include "call.hpp"
#include "core/view.hpp"
#include "torch_abi.hpp"

namespace tilewright::python::torch {
namespace {

struct Module {
  explicit Module(nb::handle torch)
      : tensor_type(torch.attr("Tensor")),
        empty_strided(torch.attr("empty_strided")),
        is_grad_enabled(torch.attr("is_grad_enabled")),
        increment_version(torch.attr("autograd").attr("graph").attr("increment_version")),
        to_dlpack(torch.attr("utils").attr("dlpack").attr("to_dlpack")),
        from_dlpack(torch.attr("from_dlpack")),
        cpu(torch.attr("device")("cpu")) {
    forward_ad = torch.attr("autograd").attr("forward_ad");
    for (const DType dtype : kDTypes)
      dtypes[static_cast<int>(dtype)] = torch.attr(concat(dtype).c_str());
    const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
      const auto* table = static_cast<const dlpack::ExchangeTable*>(
          PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
      if (table->major == 1) describe = table->describe;
      // Releases this recent take a tuple here, which spares a Python frame.
      increment_versions = nb::getattr(torch.attr("_C"), "_increment_version", nb::handle());
    }
  }

  nb::object tensor_type, empty_strided, is_grad_enabled, increment_version, to_dlpack, from_dlpack,
      cpu;
  nb::object forward_ad, increment_versions;
  nb::object current_level = nb::steal(PyUnicode_InternFromString("_current_level"));
  std::array<nb::object, kDTypes.size()> dtypes;
  decltype(dlpack::ExchangeTable::describe) describe = nullptr;
  nb::object requires_grad = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object is_neg = nb::steal(PyUnicode_InternFromString("is_neg"));
};

const Module* module = nullptr;  // Never freed: the interpreter may be gone by then.

nb::object to_tuple(const Dims& dims) {
  nb::object tuple = nb::steal(PyTuple_New(dims.size()));
  for (int axis = 0; axis < dims.size(); ++axis) {
    PyTuple_SET_ITEM(tuple.ptr(), axis, PyLong_FromLongLong(dims[axis]));
  }
  return tuple;
}

}  // namespace

void look_for_module() {
  if (module != nullptr) return;
  static PyObject* const name = PyUnicode_InternFromString("torch");
  PyObject* torch = PyDict_GetItem(PyImport_GetModuleDict(), name);
  // Another thread may be half-way through the import.
  if (torch == nullptr || !nb::hasattr(torch, "compile")) return;
  module = new Module(torch);
  bind_stable_interface();
}

bool is_tensor(nb::handle object) {
  return module != nullptr && PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(
                                                                   module->tensor_type.ptr()));
}

TensorView view(Name name, nb::handle tensor, bool is_output, nb::object& owner) {
  if (!BelowAutograd::is_active && tensor.attr(module->requires_grad).is(Py_True) &&
      module->is_grad_enabled().is(Py_True)) {
    name.fail<GradientError>(
        " requires grad, and this op has no gradient: detach it, or use torch.no_grad()");
  }
  if (!BelowAutograd::is_active &&
      nb::cast<int>(module->forward_ad.attr(module->current_level)) >= 0 &&
      !module->forward_ad.attr("unpack_dual")(tensor).attr("tangent").is_none()) {
    name.fail<NotImplementedError>(" has a forward-mode tangent, which no op carries");
  }
  if (tensor.attr(module->is_neg)().is(Py_True)) {
    if (is_output) name.fail<ValueError>(" must not be a lazily negated view");
    tensor = owner = tensor.attr("resolve_neg")();
  }
  if (module->describe == nullptr) {
    owner = module->to_dlpack(tensor.attr("detach")());
    return dlpack::view_capsule(name, owner);
  }
  dlpack::Tensor described;
  if (module->describe(tensor.ptr(), &described) != 0) {
    const nb::python_error error;
    const std::string reason = nb::str(error.value()).c_str();
    name.fail<TypeError>(" must be a dense tensor with data: ",
                         reason.substr(0, reason.find('\n')));
  }
  return dlpack::view(name, described);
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

void mark_written(nb::handle tensor) {
  if (BelowAutograd::is_active) return;
  module->increment_versions.is_valid() ? module->increment_versions(nb::make_tuple(tensor))
                                        : module->increment_version(tensor);
}

}  // namespace tilewright::python::torch
