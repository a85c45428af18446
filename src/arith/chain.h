// The chain: a dot product as a Hopper tensor core computes it. But for fp32 it is all integer or
// exact floating-point work, so it does not depend on the rounding mode.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "arith/formats.h"

namespace samebits::arith {

template <class Format>
struct ChainRules {
  // Products summed by one instruction.
  static constexpr int kStep = 16;
  // A step keeps this many bits of each term below the largest exponent among them,
  static constexpr int kAlignedBits = 25;
  // and this many of their sum below its leading one.
  static constexpr int kKeptBits = 23;
};

template <>
struct ChainRules<E4M3> {
  static constexpr int kStep = 32;
  static constexpr int kAlignedBits = 13;
  static constexpr int kKeptBits = 13;
};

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
inline float truncate_to_fp32(double value, int kept_bits) {
  if (std::abs(value) >= 0x1p128) return value > 0 ? INFINITY : -INFINITY;
  if (std::abs(value) < 0x1p-126) {
    const auto units = static_cast<std::uint32_t>(std::abs(value) * 0x1p149);
    return from_bits(units != 0 && value < 0 ? units | kSignBit : units);
  }
  const std::uint64_t extra_bits = (std::uint64_t{1} << (52 - kept_bits)) - 1;
  return static_cast<float>(
      std::bit_cast<double>(std::bit_cast<std::uint64_t>(value) & ~extra_bits));
}

template <class Format, class T>
float chain_step(float total, const T* x, std::int64_t x_stride, const T* w, std::int64_t w_stride,
                 int count) {
  using Rules = ChainRules<Format>;
  constexpr int kLeastTop = -133;
  std::array<double, Rules::kStep> products{};
  int top = total == 0 ? kLeastTop : exponent_of(total, -126);
  double plain_sum = total;
  for (int i = 0; i < count; ++i) {
    const float a = widen(x[i * x_stride]);
    const float b = widen(w[i * w_stride]);
    products[i] = static_cast<double>(a) * b;
    plain_sum += products[i];
    // The tensor core aligns to the unnormalised exponent, so 1.5 * 1.5 counts as 2^0, not 2^1.
    const int exponent =
        exponent_of(a, Format::kMinExponent) + exponent_of(b, Format::kMinExponent);
    if (products[i] != 0) top = std::max(top, exponent);
  }
  if (!std::isfinite(plain_sum)) return narrow<float>(static_cast<float>(plain_sum));

  const double to_units = wide_power_of_two(Rules::kAlignedBits - top);
  auto units = static_cast<std::int64_t>(total * to_units);  // the sum needs 33 bits
  for (const double product : products) units += static_cast<std::int64_t>(product * to_units);
  return truncate_to_fp32(static_cast<double>(units) * wide_power_of_two(top - Rules::kAlignedBits),
                          Rules::kKeptBits);
}

}  // namespace detail

// total + x . w, for values of Format, which may be held in a wider T. A chain may be resumed at
// any multiple of its step.
//
// fp32 has no tensor core: it is one FMA after another, rounded to nearest. A zero is +0.
template <class Format, class T>
float chain(float total, const T* x, std::int64_t x_stride, const T* w, std::int64_t w_stride,
            std::int64_t length) {
  if constexpr (std::is_same_v<Format, float>) {
    for (std::int64_t k = 0; k < length; ++k) total = fmaf(x[k * x_stride], w[k * w_stride], total);
    return total + 0.0F;
  } else {
    constexpr int kStep = ChainRules<Format>::kStep;
    for (std::int64_t k = 0; k < length && !is_nan(total); k += kStep) {
      const auto count = static_cast<int>(std::min<std::int64_t>(kStep, length - k));
      total = detail::chain_step<Format>(total, x + k * x_stride, x_stride, w + k * w_stride,
                                         w_stride, count);
    }
    return total;
  }
}

}  // namespace samebits::arith
