// tilewright.Quantized: a tensor of bytes, and the name of the blocks in them.

#include "frameworks.hpp"

namespace tilewright::python::quantized {

bool is_quantized(nb::handle object) { return nb::hasattr(object, "_is_quantized"); }

nb::object bytes_of(nb::handle object) { return object.attr("data"); }

TensorView view(Name name, nb::handle object, TensorView bytes) {
  const bool is_q8 = object.attr("dtype").equal(nb::str("q8_0"));
  const DType dtype = is_q8 ? DType::q8_0 : DType::q4_0;
  const int64_t block = size_of(dtype);
  const int last = bytes.rank() - 1;
  if (bytes.dtype != DType::u8) name.fail<TypeError>(" must hold uint8, got ", bytes.dtype);
  bool is_whole = last >= 0 && bytes.offset % block == 0 && bytes.sizes[last] % block == 0 &&
                  (bytes.strides[last] == 1 || bytes.sizes[last] == 0);
  for (int axis = 0; axis < last; ++axis) {
    is_whole &= bytes.sizes[axis] <= 1 || bytes.strides[axis] % block == 0;
  }
  if (!is_whole) {
    name.fail<ValueError>(" must have dense rows that are whole blocks of ", block,
                          " bytes, and as far apart, got the shape ", bytes.sizes, " and strides ",
                          bytes.strides);
  }
  for (int axis = 0; axis < last; ++axis) bytes.strides[axis] /= block;
  bytes.sizes[last] /= block;
  bytes.offset /= block;
  bytes.dtype = dtype;
  return bytes;
}

}  // namespace tilewright::python::quantized
