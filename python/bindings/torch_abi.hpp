// What Tilewright takes from PyTorch's stable C interface, which it finds at run time.
#pragma once

#include "frameworks.hpp"

namespace tilewright::python::torch {

// The address of a function in PyTorch's libraries, or null.
void* find_symbol(const std::string& name);

template <class Function>
bool find(const std::string& name, Function& function) {
  function = reinterpret_cast<Function>(find_symbol(name));
  return function != nullptr;
}

// Looks the functions up, once PyTorch is imported.
void bind_stable_interface();

// A fresh CPU tensor, without a call of Python. Null before PyTorch 2.14.
nb::object allocate_directly(const TensorView& layout);

}  // namespace tilewright::python::torch
