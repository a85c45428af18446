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

#include <cstdint>
#include <cstring>

#include "arith/chain.h"
#include "cpu/unpack_inl.h"
#include "cpu/vectors_inl.h"

#if HWY_TARGET != HWY_SCALAR
HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {

inline constexpr int kLeastTop = -100;
inline constexpr int kGreatestTop = 120;

// The chains of fp32. Returns false where Highway's MulAdd would round twice.
template <int kRows>
HWY_NOINLINE bool advance_fma_chains(const UnpackedRow* x, const UnpackedPanel& w, int depth,
                                     float (*totals)[kPanelColumns]) {
  if (!HWY_NATIVE_FMA || HWY_TARGET == HWY_EMU128) return false;
  F32 total[2 * kRows];
  for (int i = 0; i < 2 * kRows; ++i) total[i] = hn::LoadU(kF32, totals[i / 2] + i % 2 * kLanes);
  for (int k = 0; k < depth; ++k) {
    for (int i = 0; i < 2 * kRows; ++i) {
      total[i] = hn::MulAdd(hn::Set(kF32, x[i / 2].values[k]),
                            hn::Load(kF32, w.values[k] + i % 2 * kLanes), total[i]);
    }
  }
  for (int i = 0; i < 2 * kRows; ++i) {
    hn::StoreU(hn::Add(total[i], hn::Zero(kF32)), kF32, totals[i / 2] + i % 2 * kLanes);
  }
  return true;
}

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

HWY_INLINE I16 broadcast_pair(const std::int16_t* pair) {
  std::uint32_t word = 0;
  std::memcpy(&word, pair, sizeof(word));
  return hn::BitCast(kI16, hn::Set(kU32, word));
}

HWY_INLINE I32 larger_of_pair(I16 pairs) {
  const I16 raised = hn::BitCast(kI16, hn::ShiftLeft<16>(hn::BitCast(kI32, pairs)));
  return hn::ShiftRight<16>(hn::BitCast(kI32, hn::Max(pairs, raised)));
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
  U32 least = hn::Set(kU32, ~0U);

  for (std::int64_t step = 0; step < depth; step += Rules::kStep) {
    // A word has two tops, of the even places of K and of the odd ones.
    I16 tops[kRows][2];
    for (auto& halves : tops) halves[0] = halves[1] = hn::Set(kI16, kZeroExponent);
    _Pragma("GCC unroll 2") for (std::int64_t pair = 0; pair < Rules::kStep / 2; ++pair) {
      for (int half = 0; half < 2; ++half) {
        const I16 of_w = hn::Load(kI16, w.exponents[step / 2 + pair][half * kLanes]);
        for (int r = 0; r < kRows; ++r) {
          const I16 of_x = broadcast_pair(x[r].exponents + step + 2 * pair);
          tops[r][half] = hn::Max(tops[r][half], hn::Add(of_w, of_x));
        }
      }
    }

    F32 to_units[kRows][2];
    I32 units[kRows][2];
    for (int r = 0; r < kRows; ++r) {
      for (int half = 0; half < 2; ++half) {
        const I32 of_products = larger_of_pair(tops[r][half]);
        least = hn::Min(least, hn::BitCast(kU32, hn::Sub(of_products, hn::Set(kI32, kOrigin))));
        const I32 top =
            hn::Max(hn::Max(of_products, hn::Set(kI32, kLeastTop)), exponent_of(total[r][half]));
        greatest = hn::Max(greatest, top);
        to_units[r][half] = power_of_two(hn::Sub(hn::Set(kI32, Rules::kAlignedBits), top));
        units[r][half] = hn::Zero(kI32);
      }
    }

    // Each product is under 2^(kAlignedBits + 2) units, so a step's fit 32 bits.
    _Pragma("GCC unroll 2") for (std::int64_t k = step; k < step + Rules::kStep; ++k) {
      for (int half = 0; half < 2; ++half) {
        const F32 w_values = hn::Load(kF32, w.values[k] + half * kLanes);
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

  const auto too_small = hn::Lt(least, hn::Set(kU32, kLeastTop - kOrigin));
  const auto too_large = hn::Gt(greatest, hn::Set(kI32, kGreatestTop));
  if (!hn::AllFalse(kU32, too_small) || !hn::AllFalse(kI32, too_large)) return false;
  for (int r = 0; r < kRows; ++r) {
    for (int half = 0; half < 2; ++half) {
      hn::StoreU(total[r][half], kF32, totals[r] + half * kLanes);
    }
  }
  return true;
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
