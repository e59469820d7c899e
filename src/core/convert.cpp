#include "core/convert.hpp"

namespace tilewright {

void write_scalar(void* address, DType dtype, Scalar value) {
  visit_dtype(dtype, [&]<class T>() {
    write_as(address, is_floating(value.dtype()) ? convert_element<T>(value.real())
                                                 : convert_element<T>(value.integer()));
  });
}

Scalar round_scalar(Scalar value, DType dtype) {
  std::int64_t element = 0;
  write_scalar(&element, dtype, value);
  if (is_floating(dtype)) return read_number<double>(&element, dtype);
  return read_number<std::int64_t>(&element, dtype);
}

}  // namespace tilewright
