#include "call.hpp"
#include "tilewright/system.hpp"

namespace tilewright::python {

void bind_attention(nb::module_& module);
void bind_elementwise(nb::module_& module);
void bind_indexing(nb::module_& module);
void bind_matmul(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_tools(nb::module_& module);

namespace {

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const IndexError& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const NotImplementedError& error) {
    PyErr_SetString(PyExc_NotImplementedError, error.what());
  }
}

void bind_system(nb::module_& module) {
  module.def("version", version);
  module.def("cpu_targets", cpu_targets);
  module.def("dtype_codes", [] {
    nb::dict codes;
    for (int code = 0; code <= static_cast<int>(DType::q4_0); ++code) {
      codes[nb::cast(name_of(static_cast<DType>(code)))] = code;
    }
    return codes;
  });
  module.def("devices", [] {
    nb::list names;
    for (const Device device : devices()) names.append(name_of(device));
    return names;
  });
  module.def("model_of", [](std::string_view device) { return model_of(parse_device(device)); });
  module.def("why_absent",
             [](std::string_view kind) { return why_absent(parse_device(kind).kind); });
  module.def("kernels", [](std::string_view device) { return kernels(parse_device(device)); });
  module.def("force_kernel", [](std::string_view name) { context().force_kernel(name); });
  module.def("forced_kernel", [] { return context().forced_kernel(); });
  module.def("last_kernel", [] { return context().last_kernel(); });
  module.def("set_num_threads", limit_threads);
  module.def("get_num_threads", [] {
    torch::look_for_module();
    return context().executor().concurrency();
  });
}

}  // namespace
}  // namespace tilewright::python

NB_MODULE(_native, module) {
  using namespace tilewright::python;
  nb::set_leak_warnings(false);  // PyTorch's registries hold our objects until the process ends.
  numpy::initialise();
  nb::register_exception_translator(translate_error);
  const nb::exception<GradientError> gradient_error(module, "GradientError",
                                                    PyExc_NotImplementedError);
  bind_system(module);
  bind_attention(module);
  bind_elementwise(module);
  bind_indexing(module);
  bind_matmul(module);
  bind_memory(module);
  bind_tools(module);
}
