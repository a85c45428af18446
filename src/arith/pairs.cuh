// The operations of formats.h for two values at once, which the GPU does in one instruction.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arith/formats.h"

#define SAMEBITS_DEVICE __device__ __forceinline__

namespace samebits::arith {

// Two neighbouring values, laid out as in memory.
template <class T>
struct Pair {
  using Bits = std::conditional_t<sizeof(T) == 1, std::uint16_t, std::uint32_t>;
  Bits bits;

  SAMEBITS_DEVICE T low() const { return {static_cast<decltype(T::bits)>(bits)}; }
  SAMEBITS_DEVICE T high() const { return {static_cast<decltype(T::bits)>(bits >> 8 * sizeof(T))}; }
  SAMEBITS_DEVICE static Pair of(T low, T high) {
    return {static_cast<Bits>(low.bits | Bits{high.bits} << 8 * sizeof(T))};
  }
};

template <>
struct alignas(8) Pair<float> {
  float first;
  float second;

  SAMEBITS_DEVICE float low() const { return first; }
  SAMEBITS_DEVICE float high() const { return second; }
  SAMEBITS_DEVICE static Pair of(float low, float high) { return {low, high}; }
};

template <class To, class From>
SAMEBITS_DEVICE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

template <class T>
SAMEBITS_DEVICE Pair<T> narrow_pair(float low, float high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return reinterpret<Pair<T>>(__floats2bfloat162_rn(low, high));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return reinterpret<Pair<T>>(__floats2half2_rn(low, high));
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  } else if constexpr (std::is_same_v<T, E4M3>) {
    return {__nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3)};
#endif
  } else {
    return Pair<T>::of(narrow<T>(low), narrow<T>(high));
  }
}

template <class T>
SAMEBITS_DEVICE Pair<float> widen_pair(Pair<T> pair) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  if constexpr (std::is_same_v<T, E4M3>) {
    return widen_pair(reinterpret<Pair<Float16>>(__nv_cvt_fp8x2_to_halfraw2(pair.bits, __NV_E4M3)));
  }
#endif
  return {widen(pair.low()), widen(pair.high())};
}

template <class T>
using NativePair = std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat162, __half2>;

template <class T>
SAMEBITS_DEVICE Pair<T> add_pairs(Pair<T> a, Pair<T> b) {
  if constexpr (std::is_same_v<T, float>) {
    return {a.first + b.first, a.second + b.second};  // the GPU's own NaN is the one wanted
  } else {
    return reinterpret<Pair<T>>(
        __hadd2_rn(reinterpret<NativePair<T>>(a), reinterpret<NativePair<T>>(b)));
  }
}

// narrow(widen(a) * widen(b)). That rounds only once too: the product of 16-bit values is exact in
// fp32, unless it is so small that T has nothing for it but zero.
template <class T>
SAMEBITS_DEVICE Pair<T> multiply_pairs(Pair<T> a, Pair<T> b) {
  if constexpr (std::is_same_v<T, float>) {
    return {a.first * b.first, a.second * b.second};
  } else {
    return reinterpret<Pair<T>>(
        __hmul2_rn(reinterpret<NativePair<T>>(a), reinterpret<NativePair<T>>(b)));
  }
}

// Of each two values the one with the larger magnitude_bits, with any sign.
template <class T>
SAMEBITS_DEVICE Pair<T> larger_magnitudes(Pair<T> a, Pair<T> b) {
  if constexpr (std::is_same_v<T, float>) {
    return {from_bits(max(magnitude_bits(a.first), magnitude_bits(b.first))),
            from_bits(max(magnitude_bits(a.second), magnitude_bits(b.second)))};
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a.bits) : "r"(b.bits));
    return a;
#endif
  } else {
    return reinterpret<Pair<T>>(__hmax2_nan(__habs2(reinterpret<NativePair<T>>(a)),
                                            __habs2(reinterpret<NativePair<T>>(b))));
  }
}

}  // namespace samebits::arith
