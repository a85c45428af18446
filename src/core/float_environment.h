#pragma once

#include <cfenv>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace samebits {

// Puts this thread's floating-point unit in a known state for a scope: the rounding given,
// subnormals kept, no traps. Whatever the caller had set (PyTorch's set_flush_denormal, a library
// built with -ffast-math) comes back afterwards.
//
// Compilers move arithmetic on registers freely across the change, so what runs under it must take
// its inputs from memory and leave its results there.
class FloatEnvironment {
 public:
  enum class Rounding : std::uint8_t { kNearest, kTowardZero };

  explicit FloatEnvironment(Rounding rounding = Rounding::kNearest) {
#ifdef __x86_64__
    saved_ = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK |
               (rounding == Rounding::kNearest ? _MM_ROUND_NEAREST : _MM_ROUND_TOWARD_ZERO));
#else
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
    std::fesetround(rounding == Rounding::kNearest ? FE_TONEAREST : FE_TOWARDZERO);
#endif
    asm volatile("" ::: "memory");
  }

  FloatEnvironment(const FloatEnvironment&) = delete;
  FloatEnvironment& operator=(const FloatEnvironment&) = delete;

  ~FloatEnvironment() {
    asm volatile("" ::: "memory");
#ifdef __x86_64__
    _mm_setcsr(saved_);
#else
    std::fesetenv(&saved_);
#endif
  }

 private:
#ifdef __x86_64__
  unsigned saved_;
#else
  std::fenv_t saved_;
#endif
};

// To nearest, and keeping a subnormal, whatever the caller's state.
inline float to_fp32(double value) {
  const volatile double wide = value;
  const FloatEnvironment environment;
  const volatile auto rounded = static_cast<float>(wide);
  return rounded;
}

}  // namespace samebits
