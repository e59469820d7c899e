// The elementwise entries of the kernel table.

#include "cpu/elementwise/kernels.hpp"
#include "ops/backend.hpp"

TW_TARGET_BEGIN

void add_elementwise_kernels(Backend& backend) {
  backend.elementwise.add({"halves." TW_TARGET_NAME, run_halves, refuse_halves});
  backend.elementwise.add({"chain." TW_TARGET_NAME, run_chain, refuse_chain, suits_chain});
  backend.elementwise.add({"strips." TW_TARGET_NAME, run_strips});
}

TW_TARGET_END
