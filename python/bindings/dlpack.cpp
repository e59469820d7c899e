#include "core/view.hpp"
#include "frameworks.hpp"

namespace tilewright::python::dlpack {
namespace {

int code_of(Device device) {
  return std::array{kCpu, kCuda, kVulkan}[static_cast<int>(device.kind)];
}

}  // namespace

nb::tuple device_of(Device device) { return nb::make_tuple(code_of(device), device.index); }

TensorView view(Name name, const Tensor& tensor) {
  static constexpr auto kCodes = [] {
    std::array<nb::dlpack::dtype, kDTypes.size()> codes{};
    std::ranges::transform(kDTypes, codes.begin(), encode);
    return codes;
  }();
  const auto* code = std::ranges::find(kCodes, tensor.dtype);
  if (code == kCodes.end()) {
    name.fail<TypeError>(" has an unsupported dtype: DLPack type ", int{tensor.dtype.code},
                         " with ", int{tensor.dtype.bits}, " bits");
  }
  if (tensor.ndim > kMaxRank) {
    name.fail<ValueError>(" must have at most 8 dimensions, got ", tensor.ndim);
  }
  TensorView result;
  if (tensor.device.device_type == kCuda || tensor.device.device_type == kCudaManaged) {
    result.device = {Device::Kind::cuda, tensor.device.device_id};
  } else if (tensor.device.device_type != kCpu && tensor.device.device_type != kPinnedHost) {
    name.fail<NotImplementedError>(" is on DLPack device type ", tensor.device.device_type,
                                   ", which has no back end");
  }
  if (tensor.data != nullptr) {
    result.storage = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  }
  result.dtype = kDTypes[code - kCodes.begin()];
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    result.sizes.push_back(tensor.shape[axis]);
    if (tensor.strides != nullptr) result.strides.push_back(tensor.strides[axis]);
  }
  if (tensor.strides == nullptr) result.strides = contiguous_strides(result.sizes);
  return result;
}

// The capsule is left unconsumed, so its own destructor releases the tensor.
TensorView view_capsule(Name name, nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return view(name, *static_cast<Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor")));
  }
  const auto* managed =
      static_cast<VersionedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (managed == nullptr) throw nb::python_error();
  if (managed->major != 1) name.fail<TypeError>(" must use DLPack 1, got ", managed->major);
  TensorView result = view(name, managed->tensor);
  result.read_only = (managed->flags & (kReadOnly | kCopied)) != 0;
  return result;
}

// Given no stream, a CUDA producer makes the default stream wait for the tensor.
TensorView view(Name name, nb::handle object, nb::object& owner) {
  if (!nb::hasattr(object, "__dlpack__")) {
    name.fail<TypeError>(" must be a NumPy array, a PyTorch tensor or a DLPack object, got ",
                         nb::inst_name(object).c_str());
  }
  try {
    owner = object.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(1, 0));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    owner = object.attr("__dlpack__")();  // A producer from before DLPack 1.
  }
  return view_capsule(name, owner);
}

nb::object importer_for(nb::handle object) {
  if (nb::hasattr(object, "__array_namespace__")) {
    return nb::getattr(object.attr("__array_namespace__")(), "from_dlpack", nb::none());
  }
  const nb::object package = object.type().attr("__module__").attr("partition")(".")[0];
  const nb::object module = nb::module_::import_("sys").attr("modules").attr("get")(package);
  return nb::getattr(module, "from_dlpack", nb::none());
}

nb::object export_view(const TensorView& view, nb::handle owner) {
  std::array<std::size_t, kMaxRank> shape{};
  std::ranges::copy(view.sizes, shape.begin());
  return nb::ndarray<nb::array_api>(data_of(view), view.rank(), shape.data(), owner,
                                    view.strides.begin(), encode(view.dtype), code_of(view.device),
                                    view.device.index)
      .cast();
}

}  // namespace tilewright::python::dlpack
