#include "core/convert.hpp"

#include "core/float_mode.hpp"
#include "core/text.hpp"

namespace tilewright {

double Scalar::widen(float value) {
  // Volatile keeps the conversion within the scope of the mode.
  const DefaultFloatMode mode;
  const volatile float narrow = value;
  const volatile double wide = narrow;
  return wide;
}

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

void refuse_misfit(std::string_view op, std::int64_t value, DType dtype) {
  fail<ValueError>(op, "a number or 0-d tensor must fit in the result's ", dtype, ", got ", value,
                   "; cast the other operand to a wider dtype");
}

}  // namespace tilewright
