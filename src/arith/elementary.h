// exp, log and tanh, made of FMAs. Neither device's own library promises its bits.
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/formats.h"

namespace samebits::arith {

// ln 2 is their sum.
inline constexpr float kLn2High = 0x1.62e43p-1F;
inline constexpr float kLn2Low = -0x1.05c61p-29F;

namespace detail {

// Beyond these, exp is 0 and infinity.
inline constexpr float kExpLeast = -104.0F;
inline constexpr float kExpGreatest = 89.0F;

// 2^n * exp(r), where n is the integer nearest to x / ln 2. 2^n may be out of the normal range, so
// it is applied as 2^n * there, which is exact, and then `back`, the reciprocal of that.
SAMEBITS_HD float exp_within_range(float x, float there, float back) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves n in the last places
  const float shifted = fmaf(x, 0x1.715476p+0F, kRounder);
  const float n = shifted - kRounder;
  const float r = fmaf(n, -kLn2Low, fmaf(n, -kLn2High, x));
  float p = fmaf(0x1.6a4e9p-10F, r, 0x1.12397ep-7F);
  p = fmaf(p, r, 0x1.5558aep-5F);
  p = fmaf(p, r, 0x1.555492p-3F);
  p = fmaf(p, r, 0x1.fffffcp-2F);
  p = fmaf(p, r, 1.0F);
  p = fmaf(p, r, 1.0F);
  return p * from_bits((to_bits(shifted) << 23) + to_bits(there)) * back;
}

}  // namespace detail

// Within 2 ulp, as exp and log_of_normal are. For x of at most 0, or NaN.
SAMEBITS_HD float exp_of_nonpositive(float x) {
  return detail::exp_within_range(x < detail::kExpLeast ? detail::kExpLeast : x, 0x1p64F, 0x1p-64F);
}

SAMEBITS_HD float exp(float x) {
  const bool negative = x < 0.0F;
  return detail::exp_within_range(clamp(x, detail::kExpLeast, detail::kExpGreatest),
                                  negative ? 0x1p64F : 0x1p-64F, negative ? 0x1p-64F : 0x1p64F);
}

// For x that is positive and normal, or NaN. It is n * ln 2 + log(1 + f), where 1 + f lies within a
// factor of the square root of 2 from 1.
SAMEBITS_HD float log_of_normal(float x) {
  constexpr std::uint32_t kRootHalfBits = 0x3F3504F3U;
  const int exponent = static_cast<std::int32_t>(to_bits(x) - kRootHalfBits) >> 23;
  const float f = from_bits(to_bits(x) - (static_cast<std::uint32_t>(exponent) << 23)) - 1.0F;
  float p = fmaf(-0x1.383ebcp-4F, f, 0x1.087e6p-3F);
  p = fmaf(p, f, -0x1.0f4f0ep-3F);
  p = fmaf(p, f, 0x1.226b2ap-3F);
  p = fmaf(p, f, -0x1.542402p-3F);
  p = fmaf(p, f, 0x1.99a428p-3F);
  p = fmaf(p, f, -0x1.000438p-2F);
  p = fmaf(p, f, 0x1.55555p-2F);
  p = fmaf(p, f, -0x1.fffff8p-2F);
  const auto n = static_cast<float>(exponent);
  return is_nan(x) ? x : fmaf(n, kLn2High, fmaf(n, kLn2Low, fmaf(f * f, p, f)));
}

// A ratio of polynomials, within 3.3e-7 of the true value's size. It never passes 1, and is 1 from
// kTanhOfOne up. It divides by Newton's steps, since the GPU's own division has a branch.
SAMEBITS_HD float tanh(float x) {
  constexpr float kTanhOfOne = 0x1.00ea7ep+3F;
  x = clamp(x, -kTanhOfOne, kTanhOfOne);
  const float square = x * x;
  float p = fmaf(0x1.f2f2aap-27F, square, 0x1.677dap-16F);
  p = fmaf(p, square, 0x1.d099p-9F);
  p = fmaf(p, square, 0x1.12e298p-3F);
  p = fmaf(p, square, 1.0F) * x;
  float q = fmaf(0x1.bab9e4p-21F, square, 0x1.60f9aep-12F);
  q = fmaf(q, square, 0x1.ab03aep-6F);
  q = fmaf(q, square, 0x1.dec69ep-2F);
  q = fmaf(q, square, 1.0F);
  const float guess = from_bits(0x7EF311C7U - to_bits(q));
  const float error = fmaf(-q, guess, 1.0F);
  const float inverse = fmaf(guess, fmaf(error, error, error), guess);
  const float quotient = p * inverse;
  // Not the negation of an FMA: GCC folds that into the FMA, and changes the sign of a zero.
  return fmaf(fmaf(-q, quotient, p), inverse, quotient);
}

}  // namespace samebits::arith
