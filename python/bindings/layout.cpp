#include "layout.hpp"

#include "call.hpp"

namespace tilewright::python {
namespace {

struct Layout {
  TensorView view;
  Shape shape;
};

// For each axis of a result: the `identity` of the argument that it follows, that argument's axis,
// and the spare entries in it. The identity is 0 for a constant.
nb::list sources_of(const Layout& layout) {
  nb::list sources;
  for (int axis = 0; axis < layout.shape.sizes().size(); ++axis) {
    const auto [storage, source_axis, spare] = layout.shape.source(axis);
    sources.append(nb::make_tuple(reinterpret_cast<std::uintptr_t>(storage), source_axis, spare));
  }
  return sources;
}

}  // namespace

bool is_layout(nb::handle object) { return nb::isinstance<Layout>(object); }

TensorView view_of_layout(nb::handle layout) { return nb::cast<Layout&>(layout).view; }

nb::object layout_of(const Result& result) {
  const bool has_blocks = is_quantized(result.view.dtype);
  return nb::cast(
      Layout{has_blocks ? quantized::as_bytes(result.view) : result.view, result.shape});
}

Dims to_dims(const std::vector<int64_t>& values) {
  return {values.data(), values.data() + values.size()};
}

nb::tuple to_tuple(const Dims& dims) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(dims.size()));
  for (int axis = 0; axis < dims.size(); ++axis) {
    PyTuple_SET_ITEM(tuple.ptr(), axis, PyLong_FromLongLong(dims[axis]));
  }
  return tuple;
}

void bind_layout(nb::module_& module) {
  nb::class_<Layout>(module, "Layout")
      .def("__init__",
           [](Layout* self, nb::handle dtype, const std::vector<int64_t>& shape,
              const std::vector<int64_t>& strides) {
             new (self) Layout{{self, 0, dtype_named("Layout", dtype), Device{}, to_dims(shape),
                                to_dims(strides)},
                               {}};
           })
      .def_prop_ro("dtype", [](const Layout& self) { return name_of(self.view.dtype); })
      .def_prop_ro("shape", [](const Layout& self) { return to_tuple(self.view.sizes); })
      .def_prop_ro("strides", [](const Layout& self) { return to_tuple(self.view.strides); })
      .def_prop_ro(
          "identity",
          [](const Layout& self) { return reinterpret_cast<std::uintptr_t>(self.view.storage); })
      .def_prop_ro("sources", sources_of);
}

}  // namespace tilewright::python
