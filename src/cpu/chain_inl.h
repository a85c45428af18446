// arith::chain for a few rows and two vectors of columns at once. Included once for each target.
//
// A step takes two passes over its products. The first finds their largest exponent, in 16-bit
// lanes. The second scales each product by the power of two that this exponent sets, and truncates
// it to an integer. The product of two 16-bit values is exact in fp32, so nothing is lost on the
// way, provided that the exponent stays within [kLeastTop, kGreatestTop]. Where it does not, or
// where there is an infinity or a NaN, the caller is told and runs the scalar chain instead.

#if defined(SAMEBITS_CPU_CHAIN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SAMEBITS_CPU_CHAIN_INL_H
#undef SAMEBITS_CPU_CHAIN_INL_H
#else
#define SAMEBITS_CPU_CHAIN_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "arith/chain.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {

inline constexpr int kLanes = HWY_LANES(float);
inline constexpr int kPanelColumns = 2 * kLanes;
// How many rows share each load of the weights: as many as the registers hold.
inline constexpr int kChainRows = kLanes >= 16 ? 4 : 2;
// How much of K is unpacked at a time. A panel of weights then fits the first-level cache.
inline constexpr int kDepth = 128;
static_assert(kDepth % arith::ChainRules<arith::E4M3>::kStep == 0);

inline constexpr int kLeastTop = -100;
inline constexpr int kGreatestTop = 120;
// In place of an exponent: a zero's product never sets the top, and one that is not finite always
// sets it out of range, even beside a zero.
inline constexpr int kZeroExponent = -2000;
inline constexpr int kNotFiniteExponent = 4000;

// arith::exponent_of, from the bits and all in 16-bit lanes. T holds a value of Format.
template <class Format, class T>
HWY_INLINE std::int16_t exponent_field(T value) {
  constexpr std::int16_t kNotFinite = 0x7FFF >> T::kMantissaBits;
  const auto magnitude = static_cast<std::int16_t>(value.bits & 0x7FFF);
  const auto biased = static_cast<std::int16_t>(magnitude >> T::kMantissaBits);
  constexpr std::int16_t kLeastBiased = Format::kMinExponent - T::kMinExponent + 1;
  const auto exponent =
      static_cast<std::int16_t>(std::max(biased, kLeastBiased) + T::kMinExponent - 1);
  const std::int16_t finite = magnitude == 0 ? std::int16_t{kZeroExponent} : exponent;
  return biased == kNotFinite ? std::int16_t{kNotFiniteExponent} : finite;
}

// A row of x, with each exponent in both halves of its word.
struct alignas(64) UnpackedRow {
  float values[kDepth];
  std::uint32_t exponents[kDepth];

  template <class Format, class T>
  HWY_INLINE void unpack(const T* HWY_RESTRICT from, int depth) {
    for (int k = 0; k < depth; ++k) {
      values[k] = arith::widen(from[k]);
      if constexpr (sizeof(T) == 2)
        exponents[k] = static_cast<std::uint16_t>(exponent_field<Format>(from[k])) * 0x10001U;
    }
  }
};

// Columns of the weights, as [k][column].
struct alignas(64) UnpackedPanel {
  float values[kDepth * kPanelColumns];
  std::int16_t exponents[kDepth * kPanelColumns];

  // Takes `depth` values of K, from `first` on.
  template <class Format, class T>
  HWY_INLINE void unpack(const T* HWY_RESTRICT from, int first, int depth) {
    for (int i = 0; i < depth * kPanelColumns; ++i) {
      values[first * kPanelColumns + i] = arith::widen(from[i]);
      if constexpr (sizeof(T) == 2)
        exponents[first * kPanelColumns + i] = exponent_field<Format>(from[i]);
    }
  }
};

namespace hn = hwy::HWY_NAMESPACE;
inline constexpr hn::ScalableTag<float> kF32;
using F32 = hn::Vec<decltype(kF32)>;

// The chains of fp32. Returns false where Highway's MulAdd would round twice.
template <int kRows>
HWY_NOINLINE bool advance_fma_chains(const UnpackedRow* x, const UnpackedPanel& w, int depth,
                                     float (*totals)[kPanelColumns]) {
  if (!HWY_NATIVE_FMA || HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128) return false;
  F32 total[2 * kRows];
  for (int i = 0; i < 2 * kRows; ++i) total[i] = hn::LoadU(kF32, totals[i / 2] + i % 2 * kLanes);
  for (int k = 0; k < depth; ++k) {
    for (int i = 0; i < 2 * kRows; ++i) {
      total[i] =
          hn::MulAdd(hn::Set(kF32, x[i / 2].values[k]),
                     hn::Load(kF32, w.values + k * kPanelColumns + i % 2 * kLanes), total[i]);
    }
  }
  for (int i = 0; i < 2 * kRows; ++i) {
    hn::StoreU(hn::Add(total[i], hn::Zero(kF32)), kF32, totals[i / 2] + i % 2 * kLanes);
  }
  return true;
}

#if HWY_TARGET == HWY_SCALAR

template <class Rules, int kRows>
bool advance_chains(const UnpackedRow*, const UnpackedPanel&, int, float (*)[kPanelColumns]) {
  return false;  // with one lane, the scalar chain is all there is
}

#else

inline constexpr hn::ScalableTag<std::int32_t> kI32;
inline constexpr hn::ScalableTag<std::uint32_t> kU32;
inline constexpr hn::ScalableTag<std::int16_t> kI16;
inline constexpr hn::ScalableTag<std::uint16_t> kU16;
using I32 = hn::Vec<decltype(kI32)>;
using I16 = hn::Vec<decltype(kI16)>;

// On x86 ConvertTo spends three more instructions on saturating, which doubles the inner loop.
HWY_INLINE I32 truncate(F32 value) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return I32{_mm512_maskz_cvttps_epi32(0xFFFF, value.raw)};
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  return I32{_mm256_cvttps_epi32(value.raw)};
#elif HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
  return I32{_mm_cvttps_epi32(value.raw)};
#else
  return hn::ConvertTo(kI32, value);
#endif
}

HWY_INLINE F32 power_of_two(I32 exponent) {
  return hn::BitCast(kF32, hn::ShiftLeft<23>(hn::Add(exponent, hn::Set(kI32, 127))));
}

HWY_INLINE I32 exponent_of(F32 value) {
  return hn::Sub(hn::ShiftRight<23>(hn::BitCast(kI32, hn::Abs(value))), hn::Set(kI32, 127));
}

// What the tensor core keeps of a + b.
template <class Rules>
HWY_INLINE F32 kept_sum(I32 a, I32 b) {
  if constexpr (Rules::kKeptBits < 23) {
    const I32 kept = hn::Set(kI32, -(1 << (23 - Rules::kKeptBits)));
    return hn::And(hn::ConvertTo(kF32, hn::Add(a, b)), hn::BitCast(kF32, kept));
  } else {
    // It needs 33 bits. Its upper and lower parts are each exact in fp32, and the add that joins
    // them rounds toward zero.
    const I32 upper = hn::Add(hn::ShiftRight<8>(a), hn::ShiftRight<8>(b));
    const I32 lower = hn::Sub(hn::Add(a, b), hn::ShiftLeft<8>(upper));
    return hn::MulAdd(hn::ConvertTo(kF32, upper), hn::Set(kF32, 256.0F),
                      hn::ConvertTo(kF32, lower));
  }
}

// Advances the chains in `totals` over `depth` of K, a multiple of the step. Needs rounding toward
// zero. Returns false, with `totals` as they were, if any of them needs the scalar chain.
template <class Rules, int kRows>
HWY_NOINLINE bool advance_chains(const UnpackedRow* x, const UnpackedPanel& w, int depth,
                                 float (*totals)[kPanelColumns]) {
  F32 total[kRows][2];
  I32 greatest = hn::Zero(kI32);
  for (int r = 0; r < kRows; ++r) {
    for (int half = 0; half < 2; ++half) {
      // Only the scalar chain can leave a total that is finer than the least unit used here.
      const F32 start = total[r][half] = hn::LoadU(kF32, totals[r] + half * kLanes);
      const auto tiny = hn::Lt(hn::Abs(start), power_of_two(hn::Set(kI32, kLeastTop)));
      if (!hn::AllFalse(kF32, hn::AndNot(hn::Eq(start, hn::Zero(kF32)), tiny))) return false;
    }
  }
  // Counted from here without a sign, the top of a step of zeros is large rather than small.
  constexpr int kOrigin = kZeroExponent / 2;
  auto least = hn::Set(kU16, 0xFFFF);

  for (int step = 0; step < depth; step += Rules::kStep) {
    I16 tops[kRows];
    for (I16& top : tops) top = hn::Set(kI16, kZeroExponent);
    _Pragma("GCC unroll 4") for (int k = step; k < step + Rules::kStep; ++k) {
      const I16 w_exponents = hn::Load(kI16, w.exponents + k * kPanelColumns);
      for (int r = 0; r < kRows; ++r) {
        const I16 x_exponent = hn::BitCast(kI16, hn::Set(kU32, x[r].exponents[k]));
        tops[r] = hn::Max(tops[r], hn::Add(w_exponents, x_exponent));
      }
    }

    F32 to_units[kRows][2];
    I32 units[kRows][2];
    for (int r = 0; r < kRows; ++r) {
      least = hn::Min(least, hn::BitCast(kU16, hn::Sub(tops[r], hn::Set(kI16, kOrigin))));
      for (int half = 0; half < 2; ++half) {
        constexpr hn::Half<decltype(kI16)> kHalf;
        const I32 of_products = hn::PromoteTo(
            kI32, half == 0 ? hn::LowerHalf(kHalf, tops[r]) : hn::UpperHalf(kHalf, tops[r]));
        const I32 top =
            hn::Max(hn::Max(of_products, hn::Set(kI32, kLeastTop)), exponent_of(total[r][half]));
        greatest = hn::Max(greatest, top);
        to_units[r][half] = power_of_two(hn::Sub(hn::Set(kI32, Rules::kAlignedBits), top));
        units[r][half] = hn::Zero(kI32);
      }
    }

    // Each product is under 2^(kAlignedBits + 2) units, so a step's fit 32 bits.
    _Pragma("GCC unroll 2") for (int k = step; k < step + Rules::kStep; ++k) {
      for (int half = 0; half < 2; ++half) {
        const F32 w_values = hn::Load(kF32, w.values + k * kPanelColumns + half * kLanes);
        for (int r = 0; r < kRows; ++r) {
          const F32 product = hn::Mul(w_values, hn::Set(kF32, x[r].values[k]));
          units[r][half] = hn::Add(units[r][half], truncate(hn::Mul(product, to_units[r][half])));
        }
      }
    }

    for (int r = 0; r < kRows; ++r) {
      for (int half = 0; half < 2; ++half) {
        const F32 scale = to_units[r][half];
        const F32 unit =
            hn::BitCast(kF32, hn::Sub(hn::Set(kI32, 2 * 127 << 23), hn::BitCast(kI32, scale)));
        const I32 carried = truncate(hn::Mul(total[r][half], scale));
        total[r][half] = hn::Mul(kept_sum<Rules>(units[r][half], carried), unit);
      }
    }
  }

  const auto too_small = hn::Lt(least, hn::Set(kU16, kLeastTop - kOrigin));
  const auto too_large = hn::Gt(greatest, hn::Set(kI32, kGreatestTop));
  if (!hn::AllFalse(kU16, too_small) || !hn::AllFalse(kI32, too_large)) return false;
  for (int r = 0; r < kRows; ++r) {
    for (int half = 0; half < 2; ++half) {
      hn::StoreU(total[r][half], kF32, totals[r] + half * kLanes);
    }
  }
  return true;
}

#endif

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
