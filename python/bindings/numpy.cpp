#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include "frameworks.hpp"

#include <numpy/arrayobject.h>

namespace tilewright::python::numpy {
namespace {

std::optional<DType> decode(PyArrayObject* array) {
  const PyArray_Descr* type = PyArray_DESCR(array);
  if (!PyArray_ISNOTSWAPPED(array)) return std::nullopt;
  if (type->type_num >= NPY_USERDEF) {
    const bool is_bf16 = std::string_view(type->typeobj->tp_name).ends_with("bfloat16");
    return is_bf16 ? std::optional(DType::bf16) : std::nullopt;
  }
  for (const DType dtype : kDTypes) {
    // The names begin with NumPy's letters for their kinds: float, int, uint, bool.
    if (dtype != DType::bf16 && PyArray_ITEMSIZE(array) == size_of(dtype) &&
        type->kind == name_of(dtype).front()) {
      return dtype;
    }
  }
  return std::nullopt;
}

// Returns a new reference.
PyArray_Descr* encode(DType dtype) {
  static std::array<PyArray_Descr*, kDTypes.size()> known{};
  PyArray_Descr*& type = known[static_cast<int>(dtype)];
  if (type == nullptr) {
    if (dtype == DType::bf16) nb::module_::import_("ml_dtypes");  // Registers the name.
    if (PyArray_DescrConverter(nb::str(concat(dtype).c_str()).ptr(), &type) == 0) {
      throw nb::python_error();
    }
  }
  Py_INCREF(type);
  return type;
}

}  // namespace

void initialise() {
  if (_import_array() < 0) throw nb::python_error();
}

bool is_array(nb::handle object) { return PyArray_Check(object.ptr()); }

// A long double is left out: it does not turn into a Python number.
bool is_scalar(nb::handle object) {
  return PyArray_IsScalar(object.ptr(), Generic) && !PyArray_IsScalar(object.ptr(), LongDouble) &&
         !PyArray_IsScalar(object.ptr(), CLongDouble);
}

TensorView view(Name name, nb::handle object) {
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const auto dtype = decode(array);
  if (!dtype) {
    name.fail<TypeError>(" has the unsupported dtype ",
                         nb::str(nb::handle(object.attr("dtype"))).c_str());
  }
  if (!PyArray_CheckExact(array) && nb::hasattr(object, "_mask")) {
    name.fail<TypeError>(" must be a plain array, got a masked one");
  }
  const int rank = PyArray_NDIM(array);
  if (rank > kMaxRank) name.fail<ValueError>(" must have at most 8 dimensions, got ", rank);
  TensorView result{PyArray_DATA(array), 0, *dtype, Device{}, {}, {}, !PyArray_ISWRITEABLE(array)};
  const int shift = std::countr_zero(static_cast<unsigned>(size_of(*dtype)));
  for (int axis = 0; axis < rank; ++axis) {
    const std::int64_t stride = PyArray_STRIDE(array, axis);
    if (PyArray_DIM(array, axis) > 1 && (stride & (size_of(*dtype) - 1)) != 0) {
      name.fail<ValueError>(" must have strides of whole elements, got ", stride, " bytes");
    }
    result.sizes.push_back(PyArray_DIM(array, axis));
    result.strides.push_back(stride >> shift);
  }
  return result;
}

nb::object create(const TensorView& layout, nb::handle owner) {
  const Dims& sizes = layout.sizes;
  std::array<npy_intp, kMaxRank> shape{};
  std::array<npy_intp, kMaxRank> byte_strides{};
  for (int axis = 0; axis < sizes.size(); ++axis) {
    shape[axis] = sizes[axis];
    byte_strides[axis] = layout.strides[axis] * size_of(layout.dtype);
  }
  PyObject* array = PyArray_NewFromDescr(&PyArray_Type, encode(layout.dtype), sizes.size(),
                                         shape.data(), byte_strides.data(), layout.storage,
                                         owner.is_valid() ? NPY_ARRAY_WRITEABLE : 0, nullptr);
  if (array == nullptr && PyErr_ExceptionMatches(PyExc_MemoryError) != 0) {
    PyErr_Clear();
    throw std::bad_alloc();
  }
  if (array == nullptr) throw nb::python_error();
  if (owner.is_valid())
    PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array), owner.inc_ref().ptr());
  return nb::steal(array);
}

nb::object from_list(nb::handle list, bool as_floats) {
  const auto convert = [list](PyArray_Descr* type) {
    PyObject* array = PyArray_FromAny(list.ptr(), type, 0, 0, 0, nullptr);
    if (array == nullptr) throw nb::python_error();
    return nb::steal(array);
  };
  if (as_floats) return convert(encode(DType::f64));
  const nb::object array = convert(nullptr);
  return PyArray_Size(array.ptr()) > 0 ? array : convert(encode(DType::i64));
}

}  // namespace tilewright::python::numpy
