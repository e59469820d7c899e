// All block formats.
#pragma once

#include "cpu/formats/iq4_xs.hpp"
#include "cpu/formats/mxfp4.hpp"
#include "cpu/formats/q4_0.hpp"
#include "cpu/formats/q4_k.hpp"
#include "cpu/formats/q5_0.hpp"
#include "cpu/formats/q5_k.hpp"
#include "cpu/formats/q6_k.hpp"
#include "cpu/formats/q8_0.hpp"

TW_TARGET_BEGIN

// Calls visit.template operator()<Type>() with a quantised dtype as a constant.
template <class Visitor>
TW_INLINE decltype(auto) visit_format(DType dtype, Visitor&& visit) {
  switch (dtype) {
#define TW_CASE(name, values, bytes) \
  case DType::name:                  \
    return visit.template operator()<DType::name>();
    TILEWRIGHT_BLOCK_FORMATS(TW_CASE)
#undef TW_CASE
    default:
      __builtin_unreachable();
  }
}

// Whether single blocks can be read into registers, without a panel.
template <DType Type>
inline constexpr bool kLoadsInPlace = requires { &BlockFormat<Type>::load; };

TW_TARGET_END
