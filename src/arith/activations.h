// The formula of each of kActivations. The CPU, the GPU and the scalar loops all take it from here.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "arith/elementary.h"
#include "arith/formats.h"
#include "samebits/activation.h"

namespace samebits::arith {

template <Activation>
SAMEBITS_HD float activate(float x);
// Its derivative.
template <Activation>
SAMEBITS_HD float slope(float x);

template <>
SAMEBITS_HD float activate<Activation::kRelu2>(float x) {
  return x < 0.0F ? 0.0F : x * x;
}

template <>
SAMEBITS_HD float slope<Activation::kRelu2>(float x) {
  return x < 0.0F ? 0.0F : x + x;
}

SAMEBITS_HD float sigmoid(float x) { return 1.0F / (1.0F + exp(-x)); }

template <>
SAMEBITS_HD float activate<Activation::kSigmoidMul>(float x) {
  return sigmoid(x);
}

template <>
SAMEBITS_HD float slope<Activation::kSigmoidMul>(float x) {
  const float s = sigmoid(x);
  return s * (1.0F - s);
}

template <>
SAMEBITS_HD float activate<Activation::kSiluMul>(float x) {
  return x / (1.0F + exp(-x));
}

template <>
SAMEBITS_HD float slope<Activation::kSiluMul>(float x) {
  const float s = sigmoid(x);
  return s * fmaf(x, 1.0F - s, 1.0F);
}

namespace detail {

// GELU's tanh form takes the tanh of kGeluLinear * x + kGeluCubic * x^3.
inline constexpr float kGeluLinear = 0x1.988454p-1F;
inline constexpr float kGeluCubic = 0x1.2444f2p-5F;

SAMEBITS_HD float gelu_tanh(float x) { return tanh(fmaf(kGeluCubic, x * x, kGeluLinear) * x); }

}  // namespace detail

template <>
SAMEBITS_HD float activate<Activation::kGeluTanhMul>(float x) {
  return fmaf(0.5F * x, detail::gelu_tanh(x), 0.5F * x);
}

template <>
SAMEBITS_HD float slope<Activation::kGeluTanhMul>(float x) {
  x = clamp(x, -8.0F, 8.0F);  // the slope is 0 or 1 by then, and x * x cannot overflow
  const float t = detail::gelu_tanh(x);
  const float inner = fmaf(3.0F * detail::kGeluCubic, x * x, detail::kGeluLinear);
  return 0.5F * fmaf(x * inner, fmaf(-t, t, 1.0F), 1.0F + t);
}

#ifdef __CUDACC__
// The GPU's division is these steps, and a branch for operands near the ends of the range. The
// branch keeps neighbouring values from overlapping. For a 16-bit x within kSiluLimit it is never
// needed, and the tests try every such x.
inline constexpr float kSiluLimit = 64.0F;

__device__ __forceinline__ float divide_within_range(float x, float divisor) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
  inverse = fmaf(inverse, fmaf(-divisor, inverse, 1.0F), inverse);
  const float quotient = x * inverse;
  return fmaf(-fmaf(divisor, quotient, -x), inverse, quotient);
}

__device__ __forceinline__ float silu_within_limit(float x) {
  return divide_within_range(x, 1.0F + detail::exp_within_range(-x, 1.0F, 1.0F));
}

// For any 16-bit x, beside wgmma, which a call of the division's slow path would hold up. Below the
// limit, an exact scaling brings the divisor back into range.
__device__ __forceinline__ float silu_without_branch(float x) {
  const float divisor = 1.0F + exp(-x);
  const float scale = x < -kSiluLimit ? 0x1p-64F : 1.0F;
  const float quotient = divide_within_range(x, divisor * scale) * scale;
  return x > kSiluLimit ? x : divisor == INFINITY ? x * 0.0F : quotient;
}
#endif

template <Activation kWhich>
inline constexpr bool kIsGated = kActivations[static_cast<std::size_t>(kWhich)].is_gated;

// Rounds before `up`, as the two separate operations of transformers do.
template <Activation kWhich, class T>
SAMEBITS_HD float gated(float gate, float up) {
  return round_to<T>(activate<kWhich>(gate)) * up;
}

// Returns visit.operator()<which>().
template <std::size_t kIndex = 0, class Visit>
auto with_activation(Activation which, Visit visit) {
  constexpr auto kThis = static_cast<Activation>(kIndex);
  static_assert(kActivations[kIndex].activation == kThis, "kActivations is out of order");
  if constexpr (kIndex + 1 < kActivations.size()) {
    if (which != kThis) return with_activation<kIndex + 1>(which, visit);
  }
  return visit.template operator()<kThis>();
}

}  // namespace samebits::arith
