#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace tilewright {

// Rounds to nearest, keeps subnormals and masks traps for the length of a scope, whatever the
// thread was set to. Without it a result would depend on the caller, and on which thread
// computed it.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#ifdef __x86_64__
  // Writing the register stalls the core, so the usual mode is left alone.
  DefaultFloatMode() {
    if ((saved_ & ~kFlags) != kAllTrapsMasked) _mm_setcsr(kAllTrapsMasked);
  }
  ~DefaultFloatMode() {
    if (_mm_getcsr() != saved_) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kFlags = 0x3f;
  static constexpr unsigned kAllTrapsMasked = 0x1f80;
  unsigned saved_ = _mm_getcsr();
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace tilewright
