// Rotary position embedding. Neither device's own sine and cosine promise their bits.
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/formats.h"

namespace samebits::arith {

// By position * frequency radians. The angle is reduced in fp64, so a late position loses nothing.
class Rotation {
 public:
  Rotation() = default;

  SAMEBITS_HD Rotation(std::int64_t position, float frequency, float factor) {
    constexpr double kQuartersPerRadian = 0x1.45f306dc9c883p-1;
    constexpr double kRounder =
        0x1.8p52;  // adding it leaves the nearest integer in the last places
    const double quarters =
        static_cast<double>(position) * (static_cast<double>(frequency) * kQuartersPerRadian);
    const double shifted = quarters + kRounder;
    const auto quadrant = static_cast<std::uint32_t>(__builtin_bit_cast(std::uint64_t, shifted));
    const auto rest = static_cast<float>(quarters - (shifted - kRounder));
    const float square = rest * rest;

    float sine = fmaf(-0x1.2d93p-8F, square, 0x1.465e92p-4F);
    sine = fmaf(sine, square, -0x1.4abbbap-1F);
    sine = fmaf(sine, square, 0x1.921fb6p+0F) * rest;
    float cosine = fmaf(0x1.d9f7bap-11F, square, -0x1.55c664p-6F);
    cosine = fmaf(cosine, square, 0x1.03c1dep-2F);
    cosine = fmaf(cosine, square, -0x1.3bd3ccp+0F);
    cosine = fmaf(cosine, square, 1.0F);

    const float signed_factor = (quadrant & 2) != 0 ? -factor : factor;
    cosine_ = ((quadrant & 1) != 0 ? -sine : cosine) * signed_factor;
    sine_ = ((quadrant & 1) != 0 ? cosine : sine) * signed_factor;
  }

  // What becomes of each value of the pair (x, y).
  SAMEBITS_HD float first(float x, float y) const { return fmaf(x, cosine_, -(y * sine_)); }
  SAMEBITS_HD float second(float x, float y) const { return fmaf(y, cosine_, x * sine_); }

 private:
  float cosine_;
  float sine_;
};

}  // namespace samebits::arith
