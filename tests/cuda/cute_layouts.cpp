#include "cute_layouts.hpp"

#include <cute/layout.hpp>
// The traits need the layouts first.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

namespace cute_says {

using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
using Straight = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
using Transposed = cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>;

int place_in_a(int lane, int value) { return Mma::ALayout{}(lane, value); }
int place_in_b(int lane, int value) { return Mma::BLayout{}(lane, value); }
int place_in_c(int lane, int value) { return Mma::CLayout{}(lane, value); }

// These layouts count bits.
int place_of_source(int lane, int value) {
  static_assert(std::is_same_v<Straight::SrcLayout, Transposed::SrcLayout>);
  return Straight::SrcLayout{}(lane, 16 * value) / 16;
}

int place_of_result(bool transposed, int lane, int value) {
  return (transposed ? Transposed::DstLayout{}(lane, 16 * value)
                     : Straight::DstLayout{}(lane, 16 * value)) /
         16;
}

}  // namespace cute_says
