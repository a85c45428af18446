// Terms as whole numbers of a unit, which add up the same in any order.
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/formats.h"
#include "samebits/exact_sums.h"

namespace samebits::arith {

// Modulo 2^64, so that a sum which passes the range on its way comes back.
using Fixed = std::uint64_t;

// To nearest even. It is anything at all unless the magnitude is below 2^63.
SAMEBITS_HD Fixed nearest_integer(float value) {
#ifdef __CUDA_ARCH__
  return __float2ll_rn(value);
#else
  return std::llrint(value);
#endif
}

// Rounds terms, and remembers whether all were in range.
class TermRounder {
 public:
  SAMEBITS_HD explicit TermRounder(int unit_exponent) : scale_(power_of_two(-unit_exponent)) {}

  SAMEBITS_HD Fixed operator()(float term) {
    const float units = term * scale_;
    fits_ &= fabsf(units) < power_of_two(kTermBits);
    return nearest_integer(units);
  }

  SAMEBITS_HD bool has_overflowed() const { return !fits_; }

 private:
  float scale_;
  bool fits_ = true;
};

SAMEBITS_HD float from_fixed(Fixed sum, int unit_exponent) {
  constexpr std::int64_t kLimit = std::int64_t{1} << kTotalBits;
  const auto units = static_cast<std::int64_t>(sum);
  if (units >= kLimit || units <= -kLimit) return from_bits(kNanBits);
  return static_cast<float>(units) * power_of_two(unit_exponent);
}

// A sum of squares. A square is below 2^62 units, and is cut into limbs that 2^42 terms cannot
// fill.
class SquareSum {
 public:
  Fixed limbs[kSquareLimbs] = {};

  SAMEBITS_HD explicit SquareSum(float largest) {
    const int exponent = static_cast<int>(magnitude_bits(largest) >> 23) - 127;
    scale_ = power_of_two(exponent < -126 ? 126 : exponent > 126 ? -126 : -exponent);
  }

  // What is not finite is left out. `largest` shows it.
  SAMEBITS_HD void add(float value) {
    const float scaled = value * scale_;
    const float square = scaled * scaled;
    const Fixed units = nearest_integer(square < 16.0F ? square * 0x1p58F : 0.0F);
    SAMEBITS_UNROLL
    for (int i = 0; i < kSquareLimbs; ++i) {
      limbs[i] += units >> (i * kSquareLimbBits) & ((1U << kSquareLimbBits) - 1);
    }
  }

 private:
  float scale_;
};

}  // namespace samebits::arith
