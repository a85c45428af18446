// The number formats, and rounding between them and fp32. A NaN that is rounded to any format
// becomes all ones but the sign, which is also what the GPU's own conversions give.
#pragma once

#include <cstdint>

#include "arith/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace samebits::arith {

struct BFloat16 {
  static constexpr int kMantissaBits = 7;
  static constexpr int kMinExponent = -126;
  std::uint16_t bits;
};

struct Float16 {
  static constexpr int kMantissaBits = 10;
  static constexpr int kMinExponent = -14;
  std::uint16_t bits;
};

struct E4M3 {
  static constexpr int kMantissaBits = 3;
  static constexpr int kMinExponent = -6;
  static constexpr float kMax = 448.0F;
  std::uint8_t bits;
};

// A power of two, as a scale.
struct E8M0 {
  static constexpr std::uint8_t kNan = 255;
  std::uint8_t bits;
};

template <class T>
inline constexpr float kLargest = 0x1.fffffep127F;
template <>
inline constexpr float kLargest<BFloat16> = 0x1.fep127F;
template <>
inline constexpr float kLargest<Float16> = 65504.0F;

inline constexpr std::uint32_t kSignBit = 0x80000000U;
inline constexpr std::uint32_t kInfinityBits = 0x7F800000U;
inline constexpr std::uint32_t kNanBits = 0x7FFFFFFFU;

// As integers these order like the magnitudes, with NaN above infinity.
SAMEBITS_HD std::uint32_t magnitude_bits(float value) { return to_bits(value) & ~kSignBit; }
SAMEBITS_HD bool is_nan(float value) { return magnitude_bits(value) > kInfinityBits; }
template <class Half>
SAMEBITS_HD bool is_finite(Half value) {
  return (value.bits & 0x7FFF) >> Half::kMantissaBits != 0x7FFF >> Half::kMantissaBits;
}
SAMEBITS_HD float power_of_two(int exponent) {
  return from_bits(static_cast<std::uint32_t>(exponent + 127) << 23);
}

// A NaN stays one.
SAMEBITS_HD float clamp(float value, float least, float greatest) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(least));
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(greatest));
  return value;
#else
  return value < least ? least : value > greatest ? greatest : value;
#endif
}

// The host's conversions have no branches, so that loops over them vectorize.
namespace detail {

// Moved into an fp32's fields the value is right but for the bias, subnormals included.
template <class T>
SAMEBITS_HD std::uint32_t widen_magnitude(std::uint32_t magnitude) {
  return to_bits(from_bits(magnitude << (23 - T::kMantissaBits)) *
                 power_of_two(126 + T::kMinExponent));
}

// Rounds to nearest even, as if T's exponent had no upper limit.
template <class T>
SAMEBITS_HD std::uint32_t round_magnitude(std::uint32_t magnitude) {
  constexpr int kDropped = 23 - T::kMantissaBits;
  const std::uint32_t rebiased = magnitude - (std::uint32_t{126 + T::kMinExponent} << 23);
  const std::uint32_t normal =
      (rebiased + (1U << (kDropped - 1)) - 1 + (rebiased >> kDropped & 1)) >> kDropped;
  // The last place of `anchor` is T's smallest subnormal, so the adder does the rounding.
  const float anchor = power_of_two(T::kMinExponent + kDropped);
  const std::uint32_t subnormal = to_bits(from_bits(magnitude) + anchor) - to_bits(anchor);
  return magnitude < to_bits(power_of_two(T::kMinExponent)) ? subnormal : normal;
}

}  // namespace detail

SAMEBITS_HD float widen(float value) { return value; }

SAMEBITS_HD float widen(BFloat16 value) { return from_bits(std::uint32_t{value.bits} << 16); }

SAMEBITS_HD float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const std::uint32_t magnitude = value.bits & 0x7FFFU;
  const std::uint32_t special = magnitude >= 0x7C00U ? kInfinityBits : 0;
  return from_bits(detail::widen_magnitude<Float16>(magnitude) | special |
                   (value.bits & 0x8000U) << 16);
#endif
}

SAMEBITS_HD float widen(E4M3 value) {
  const std::uint32_t magnitude = value.bits & 0x7FU;
  const std::uint32_t wide = detail::widen_magnitude<E4M3>(magnitude) | (value.bits & 0x80U) << 24;
  return from_bits(magnitude == 0x7FU ? kNanBits : wide);
}

SAMEBITS_HD float widen(E8M0 value) {
  const std::uint32_t normal =
      value.bits == E8M0::kNan ? kNanBits : std::uint32_t{value.bits} << 23;
  return value.bits == 0 ? 0x1p-127F : from_bits(normal);
}

template <class T>
SAMEBITS_HD T narrow(float value);

template <>
SAMEBITS_HD float narrow<float>(float value) {
  return is_nan(value) ? from_bits(kNanBits) : value;
}

template <>
SAMEBITS_HD BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  // The instruction that converts two values is several times as fast as the one for one.
  return {__bfloat16_as_ushort(__floats2bfloat162_rn(value, 0.0F).x)};
#else
  const std::uint32_t bits = to_bits(value);
  const std::uint32_t rounded = (bits + 0x7FFFU + (bits >> 16 & 1)) >> 16;
  return {static_cast<std::uint16_t>(is_nan(value) ? 0x7FFFU : rounded)};
#endif
}

template <>
SAMEBITS_HD Float16 narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const std::uint32_t rounded = detail::round_magnitude<Float16>(magnitude_bits(value));
  const std::uint32_t bits = (rounded < 0x7C00U ? rounded : 0x7C00U) | to_bits(value) >> 31 << 15;
  return {static_cast<std::uint16_t>(is_nan(value) ? 0x7FFFU : bits)};
#endif
}

// Saturates: e4m3 has no infinity.
template <>
SAMEBITS_HD E4M3 narrow<E4M3>(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return {__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3)};
#else
  const std::uint32_t rounded = detail::round_magnitude<E4M3>(magnitude_bits(value));
  const std::uint32_t bits = (rounded < 0x7EU ? rounded : 0x7EU) | to_bits(value) >> 31 << 7;
  return {static_cast<std::uint8_t>(is_nan(value) ? 0x7FU : bits)};
#endif
}

// The nearest value of T, kept in fp32.
template <class T>
SAMEBITS_HD float round_to(float value) {
  return widen(narrow<T>(value));
}

// a + b in T. fp32 has more than twice the digits of a 16-bit format, so rounding twice is the same
// as rounding once, and this equals the GPU's own 16-bit add.
template <class T>
SAMEBITS_HD T add(T a, T b) {
  return narrow<T>(widen(a) + widen(b));
}

}  // namespace samebits::arith
