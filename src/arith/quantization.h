// From values to e4m3 and its scales, and back.
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/formats.h"

namespace samebits::arith {

// The scale, an fp32 or an E8M0, of values whose largest magnitude_bits is `amax`. As bits, scales
// order as their `amax` do.
template <class Scale>
SAMEBITS_HD Scale scale_of(std::uint32_t amax);

// The floor keeps zeros from 0 / 0.
template <>
SAMEBITS_HD float scale_of<float>(std::uint32_t amax) {
  constexpr float kFloor = 1e-8F;
  const float scale = from_bits(amax) / E4M3::kMax;
  return narrow<float>(scale < kFloor ? kFloor : scale);
}

// The next power of two, so that no value saturates.
template <>
SAMEBITS_HD E8M0 scale_of<E8M0>(std::uint32_t amax) {
  const std::uint32_t exact = magnitude_bits(from_bits(amax) / E4M3::kMax);
  if (exact >= kInfinityBits) return {E8M0::kNan};
  return {static_cast<std::uint8_t>(exact <= to_bits(0x1p-127F) ? 0 : (exact + 0x7FFFFFU) >> 23)};
}

// What a value is multiplied by on its way to e4m3.
template <class Scale>
SAMEBITS_HD float multiplier_of(Scale scale) {
  return 1.0F / widen(scale);
}

// These are then rounded to T.
template <class T>
SAMEBITS_HD float dequantize(float value, float scale) {
  return value * scale;
}

// A value may have been rounded up past T's largest, and saturates.
template <class T>
SAMEBITS_HD float dequantize(float value, E8M0 scale) {
  return clamp(value * widen(scale), -kLargest<T>, kLargest<T>);
}

// An FP8 product is a chain for each this much of K, and their sum in fp32.
inline constexpr int kFp8ChainLength = 128;

SAMEBITS_HD float chain_scale(float x_scale, float w_scale) { return x_scale * w_scale; }

// Where a scale changes along K, each chain is scaled as it joins the sum.
SAMEBITS_HD float join_scaled_chain(float total, float chain, float scale) {
  return fmaf(chain, scale, total);
}

// Otherwise the chains are added, and a shard's sum is scaled.
SAMEBITS_HD float scale_sum(float total, float x_scale, float w_scale) {
  return total * chain_scale(x_scale, w_scale);
}

}  // namespace samebits::arith
