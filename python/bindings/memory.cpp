// Tensors that Tilewright owns, on any device. tilewright.DeviceTensor is built on these.

#include "tilewright/memory.hpp"

#include "call.hpp"
#include "core/view.hpp"
#include "layout.hpp"
#include "ops/arguments.hpp"
#include "tilewright/copy.hpp"

namespace tilewright::python {
namespace owned {

bool is_tensor(nb::handle object) { return nb::isinstance<Tensor>(object); }

nb::object create(const TensorView& layout) {
  const tilewright::Tensor memory(layout.dtype, layout.sizes, layout.device);
  Tensor tensor{memory, memory};
  tensor.view.strides = layout.strides;
  return nb::cast(tensor);
}

}  // namespace owned

namespace {

using Owned = owned::Tensor;

Owned permute(Owned self, const std::vector<int64_t>& axes) {
  const TensorView before = self.view;
  const Arguments check("permute");
  std::vector<int> order(axes.size());
  std::ranges::transform(axes, order.begin(),
                         [&](int64_t axis) { return check.axis(axis, before.rank()); });
  for (int axis = 0; axis < before.rank(); ++axis) {
    if (std::ssize(order) != before.rank() || std::ranges::count(order, axis) != 1) {
      check.fail("expected each of the ", before.rank(), " axes once, got ", to_dims(axes));
    }
    self.view.sizes[axis] = before.sizes[order[axis]];
    self.view.strides[axis] = before.strides[order[axis]];
  }
  return self;
}

// NumPy's basic indexing: integers, slices, None and one ellipsis.
Owned index(Owned self, nb::handle key) {
  const nb::tuple parts =
      nb::isinstance<nb::tuple>(key) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key);
  TensorView& view = self.view;
  int unnamed = view.rank();
  int ellipses = 0;
  for (const nb::handle part : parts) {
    unnamed -= part.is_none() || part.is(nb::ellipsis()) ? 0 : 1;
    ellipses += part.is(nb::ellipsis()) ? 1 : 0;
  }
  if (unnamed < 0 || ellipses > 1)
    fail<IndexError>("index", "too many indices for the shape ", view.sizes);
  int axis = 0;
  for (const nb::handle part : parts) {
    int64_t entry = 0;
    if (part.is_none()) {
      view = unsqueeze(view, axis++);
    } else if (part.is(nb::ellipsis())) {
      axis += unnamed;
    } else if (nb::isinstance<nb::slice>(part)) {
      const auto [start, stop, step, count] = nb::borrow<nb::slice>(part).compute(view.sizes[axis]);
      view = slice(view, axis++, start, static_cast<int64_t>(count), step);
    } else if (PyBool_Check(part.ptr()) || !nb::try_cast(part, entry)) {
      fail<TypeError>("index", "expected integers, slices, None or ..., got ",
                      nb::inst_name(part).c_str());
    } else if (const int64_t size = view.sizes[axis]; entry < -size || entry >= size) {
      fail<IndexError>("index", entry, " is out of range for size ", size);
    } else {
      view = select(view, axis, entry < 0 ? entry + size : entry);
    }
  }
  return self;
}

nb::object call_empty(const std::vector<int64_t>& shape, nb::handle dtype,
                      std::string_view device) {
  const Dims sizes = to_dims(shape);
  return owned::create({nullptr, 0, dtype_named("empty", dtype), parse_device(device), sizes,
                        contiguous_strides(sizes)});
}

void call_synchronize(std::string_view name) {
  const Device device = parse_device(name);
  const Call call("synchronize");
  void* stream = torch::current_stream(device);
  call.on_context([&](Context& on) {
    for (void* each : {stream, static_cast<void*>(nullptr)}) {
      on.set_stream(each);
      synchronize(device, on);
    }
  });
}

nb::object call_to(Call& call, nb::handle x, nb::handle destination) {
  const TensorView source = call.input("x", x);
  call_synchronize(name_of(source.device));
  const Device device = parse_device(nb::cast<std::string_view>(destination));
  if (device == Device{}) {
    Arguments("to").shape("the result", source.sizes);
    TensorView result{
        nullptr, 0, source.dtype, device, source.sizes, contiguous_strides(source.sizes)};
    // A call with no input gives a NumPy array.
    nb::object array = Call("to").allocate(result);
    call.on_context([&](Context& on) { copy(to(source, device, on), result, on); });
    return array;
  }
  std::optional<Tensor> moved;
  call.on_context([&](Context& on) { moved = to(source, device, on); });
  if (device == source.device) call_synchronize(name_of(device));
  return nb::cast(Owned{*moved, *moved});
}

nb::object export_capsule(nb::handle self, const nb::kwargs& options) {
  const TensorView& view = nb::cast<Owned&>(self).view;
  if (view.device.kind == Device::Kind::vulkan) {
    throw nb::buffer_error("a Vulkan tensor cannot be shared: use tilewright.to(x, 'cpu')");
  }
  // The consumer's stream must not run ahead of the work that fills the tensor.
  call_synchronize(name_of(view.device));
  if (options.contains("stream")) nb::del(options["stream"]);
  return dlpack::export_view(view, self).attr("__dlpack__")(**options);
}

}  // namespace

void bind_memory(nb::module_& module) {
  nb::class_<Owned>(module, "DeviceTensor",
                    "A tensor from tilewright.empty or tilewright.to, or a view of one.")
      .def_prop_ro("shape", [](const Owned& self) { return to_tuple(self.view.sizes); })
      .def_prop_ro(
          "strides", [](const Owned& self) { return to_tuple(self.view.strides); }, "In elements.")
      .def_prop_ro("dtype", [](const Owned& self) { return name_of(self.view.dtype); })
      .def_prop_ro("device", [](const Owned& self) { return name_of(self.view.device); })
      .def("permute",
           [](const Owned& self, const nb::args& axes) {
             return permute(self, nb::cast<std::vector<int64_t>>(axes));
           })
      .def("__getitem__", index, nb::arg().none())
      .def("__dlpack__", export_capsule)
      .def("__dlpack_device__",
           [](const Owned& self) { return dlpack::device_of(self.view.device); })
      .def("__repr__", [](const Owned& self) {
        return concat("DeviceTensor(", self.view.sizes, ", ", self.view.dtype, ", ",
                      self.view.device, ")");
      });
  module.def("empty", call_empty);
  define(module, "to", call_to, "x", "device");
  module.def("synchronize", call_synchronize);
}

}  // namespace tilewright::python
