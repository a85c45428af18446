// The chain: a dot product as a Hopper tensor core computes it. For bf16 and fp16 it is all integer
// or exact floating-point work, so it does not depend on the rounding mode.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "arith/formats.h"

namespace samebits::arith {

// Products summed by one instruction.
inline constexpr int kChainStep = 16;
// A step keeps this many bits of each term below the largest exponent among them.
inline constexpr int kAlignedBits = 25;

// A subnormal of a format counts as having the format's least exponent.
SAMEBITS_HD int exponent_of(float value, int min_exponent) {
  const int exponent = static_cast<int>(magnitude_bits(value) >> 23) - 127;
  return exponent > min_exponent ? exponent : min_exponent;
}

namespace detail {

inline double wide_power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

// Toward zero, except that what is too large becomes infinite. A zero is +0.
inline float truncate_to_fp32(double value) {
  if (std::abs(value) >= 0x1p128) return value > 0 ? INFINITY : -INFINITY;
  if (std::abs(value) < 0x1p-126) {
    const auto units = static_cast<std::uint32_t>(std::abs(value) * 0x1p149);
    return from_bits(units != 0 && value < 0 ? units | kSignBit : units);
  }
  constexpr std::uint64_t kExtraBits = (std::uint64_t{1} << (52 - 23)) - 1;
  return static_cast<float>(
      std::bit_cast<double>(std::bit_cast<std::uint64_t>(value) & ~kExtraBits));
}

template <class T>
float chain_step(float total, const T* x, std::int64_t x_stride, const T* w, std::int64_t w_stride,
                 int count) {
  constexpr int kLeastTop = -133;
  std::array<double, kChainStep> products{};
  int top = total == 0 ? kLeastTop : exponent_of(total, -126);
  double plain_sum = total;
  for (int i = 0; i < count; ++i) {
    const float a = widen(x[i * x_stride]);
    const float b = widen(w[i * w_stride]);
    products[i] = static_cast<double>(a) * b;
    plain_sum += products[i];
    // The tensor core aligns to the unnormalised exponent, so 1.5 * 1.5 counts as 2^0, not 2^1.
    const int exponent = exponent_of(a, T::kMinExponent) + exponent_of(b, T::kMinExponent);
    if (products[i] != 0) top = std::max(top, exponent);
  }
  if (!std::isfinite(plain_sum)) return narrow<float>(static_cast<float>(plain_sum));

  const double to_units = wide_power_of_two(kAlignedBits - top);
  auto units = static_cast<std::int64_t>(total * to_units);  // the sum needs 33 bits
  for (const double product : products) units += static_cast<std::int64_t>(product * to_units);
  return truncate_to_fp32(static_cast<double>(units) * wide_power_of_two(top - kAlignedBits));
}

}  // namespace detail

// total + x . w, for bf16 or fp16. A chain may be resumed at any multiple of kChainStep.
template <class T>
float chain(float total, const T* x, std::int64_t x_stride, const T* w, std::int64_t w_stride,
            std::int64_t length) {
  for (std::int64_t k = 0; k < length && !is_nan(total); k += kChainStep) {
    const auto count = static_cast<int>(std::min<std::int64_t>(kChainStep, length - k));
    total =
        detail::chain_step(total, x + k * x_stride, x_stride, w + k * w_stride, w_stride, count);
  }
  return total;
}

// fp32 has no tensor core: it is one FMA after another, rounded to nearest. A zero is +0.
inline float chain(float total, const float* x, std::int64_t x_stride, const float* w,
                   std::int64_t w_stride, std::int64_t length) {
  for (std::int64_t k = 0; k < length; ++k) total = fmaf(x[k * x_stride], w[k * w_stride], total);
  return total + 0.0F;
}

}  // namespace samebits::arith
