// What Tilewright takes from PyTorch's stable C interface, which it finds at run time.
#pragma once

#include "frameworks.hpp"

namespace tilewright::python::torch {

// Looks the functions up, once PyTorch is imported.
void bind_stable_interface();

// A fresh CPU tensor, without a call of Python. Null before PyTorch 2.14.
nb::object allocate_directly(const TensorView& layout);

}  // namespace tilewright::python::torch
