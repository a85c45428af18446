// Unpacks a product's operands into what the SIMD chain reads: each value as an fp32, and its
// exponent in 16 bits. Included once for each target.

#if defined(SAMEBITS_CPU_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SAMEBITS_CPU_UNPACK_INL_H
#undef SAMEBITS_CPU_UNPACK_INL_H
#else
#define SAMEBITS_CPU_UNPACK_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arith/chain.h"
#include "core/integer.h"
#include "cpu/transpose_inl.h"
#include "cpu/vectors_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {

inline constexpr int kPanelColumns = 2 * kLanes;
// How many rows of x share each load of a panel: as many as the registers hold.
inline constexpr int kChainRows = kLanes >= 16 ? 4 : 2;
// How much of K is unpacked at a time. A panel of weights then fits the first-level cache.
inline constexpr int kDepth = 128;
static_assert(kDepth % arith::ChainRules<arith::E4M3>::kStep == 0);

// Rows of one operand, over at most kDepth of K.
template <class T>
struct Slab {
  const T* data;
  std::int64_t row_stride;
  std::int64_t k_stride;
  int rows;

  const T* at(int row, int k = 0) const { return data + row * row_stride + k * k_stride; }
  Slab part(int first, int most) const {
    return {at(first), row_stride, k_stride, std::min(most, rows - first)};
  }
};

#if HWY_TARGET != HWY_SCALAR

// In place of an exponent: a zero's product never sets a step's top, and one that is not finite
// always sets it out of range, even beside a zero.
inline constexpr int kZeroExponent = -2000;
inline constexpr int kNotFiniteExponent = 4000;

// Both operands are padded with zeros, which a chain ignores, to whole steps and whole vectors.
inline constexpr int kPaddedDepth = 32;
static_assert(kPaddedDepth % arith::ChainRules<arith::E4M3>::kStep == 0);
static_assert(kPaddedDepth % kPerVector<std::int16_t> == 0 && kDepth % kPaddedDepth == 0);

// arith::exponent_of, from the bits of values of Format that are held in T.
template <class Format, class T>
HWY_INLINE I16 exponents_of(I16 bits) {
  const I16 magnitude = hn::And(bits, hn::Set(kI16, 0x7FFF));
  const I16 biased = hn::ShiftRight<T::kMantissaBits>(magnitude);
  const I16 exponent = hn::Max(hn::Add(biased, hn::Set(kI16, T::kMinExponent - 1)),
                               hn::Set(kI16, Format::kMinExponent));
  const I16 finite =
      hn::IfThenElse(hn::Eq(magnitude, hn::Zero(kI16)), hn::Set(kI16, kZeroExponent), exponent);
  return hn::IfThenElse(hn::Eq(biased, hn::Set(kI16, 0x7FFF >> T::kMantissaBits)),
                        hn::Set(kI16, kNotFiniteExponent), finite);
}

// arith::widen, for values in the upper halves of words whose lower halves are zero. What is not
// finite may come out as anything, since its exponent sends it to the scalar chain.
template <class T>
HWY_INLINE F32 widen_upper(U32 words) {
  if constexpr (std::is_same_v<T, arith::BFloat16>) {
    return hn::BitCast(kF32, words);
  } else {
    // The shift leaves copies of the sign in the three exponent bits that fp16 lacks.
    const I32 shifted = hn::ShiftRight<3>(hn::BitCast(kI32, words));
    const F32 fields = hn::BitCast(kF32, hn::AndNot(hn::Set(kI32, 0x70000000), shifted));
    return hn::Mul(fields, hn::Set(kF32, arith::power_of_two(126 + T::kMinExponent)));
  }
}

// Copies `count` values that are `stride` apart, and then zeros up to `padded`.
template <class T>
HWY_INLINE void gather(T* HWY_RESTRICT to, const T* HWY_RESTRICT from, std::int64_t stride,
                       int count, int padded) {
  constexpr hn::ScalableTag<std::uint8_t> kBytes;
  int i = 0;
  for (; stride == 1 && i + kPerVector<T> <= count; i += kPerVector<T>) {
    hn::StoreU(load_bits(kBytes, from + i), kBytes, reinterpret_cast<std::uint8_t*>(to + i));
  }
  for (; i < padded; ++i) to[i] = i < count ? from[i * stride] : T{};
}

// A row of x.
struct alignas(64) UnpackedRow {
  float values[kDepth];
  std::int16_t exponents[kDepth];

  template <class Format, class T>
  HWY_INLINE void unpack(const Slab<T>& x, int row, int depth) {
    const int padded = round_up(depth, kPaddedDepth);
    if constexpr (sizeof(T) == 4) {
      gather(values, x.at(row), x.k_stride, depth, padded);
    } else {
      constexpr hn::Rebind<std::uint16_t, decltype(kU32)> kU16;
      alignas(64) T staged[kDepth];
      gather(staged, x.at(row), x.k_stride, depth, padded);
      for (int k = 0; k < padded; k += kLanes) {
        const U32 words = hn::PromoteTo(kU32, load_bits(kU16, staged + k));
        hn::Store(widen_upper<T>(hn::ShiftLeft<16>(words)), kF32, values + k);
      }
      for (int k = 0; k < padded; k += kPerVector<T>) {
        hn::Store(exponents_of<Format, T>(load_bits(kI16, staged + k)), kI16, exponents + k);
      }
    }
  }
};

// Up to kPanelColumns rows of the weights, which are the output's columns.
struct alignas(64) UnpackedPanel {
  float values[kDepth][kPanelColumns];
  // Two neighbours along K stay in one word, so that it is words that are transposed, not values.
  std::int16_t exponents[kDepth / 2][kPanelColumns][2];

  // `next` is where the caller's next panel starts. It is only prefetched, so it may be a guess.
  template <class Format, class T>
  HWY_NOINLINE void unpack(const Slab<T>& w, int depth, const T* next) {
    for (int column = 0; column < kPanelColumns; column += kLanes) {
      if (w.k_stride == 1) {
        unpack_k_major<Format>(w, column, depth, next + column * w.row_stride);
      } else {
        unpack_n_major<Format>(w, column, depth);
      }
    }
  }

 private:
  // This and unpack_n_major take kLanes columns, from `column` on.
  template <class Format, class T>
  HWY_INLINE void unpack_k_major(const Slab<T>& w, int column, int depth, const T* next) {
    const int padded = round_up(depth, kPaddedDepth);
    const std::int64_t pitch = w.row_stride;
    // Rows that are a multiple of 4 KiB apart share a set of the cache, and would evict one another
    // if they were read side by side.
    alignas(64) T staged[kLanes][kDepth];
    for (int i = 0; i < kLanes; ++i) {
      const bool exists = column + i < w.rows;
      gather(staged[i], w.at(exists ? column + i : 0), 1, exists ? depth : 0, padded);
    }
    for (std::int64_t k = 0; k < padded; k += kPerVector<T>) {
      for_each_column(staged[0] + k, kDepth, [&](int i, U32 words) HWY_ATTR {
        prefetch(next, pitch, k * kLanes + i * kPerVector<T>);
        put<Format, T>(words, k + i * kPerWord<T>, column);
      });
    }
  }

  // A panel has more rows than the processor follows by itself. The next one is asked for at the
  // pace at which this one is unpacked, since a burst of requests would stall the loads.
  template <class T>
  static HWY_INLINE void prefetch(const T* rows, std::int64_t pitch, std::uint64_t values_done) {
    constexpr int kLineBytes = 64;
    if (values_done * sizeof(T) % kLineBytes != 0) return;
    const auto row = static_cast<std::int64_t>(values_done / kDepth);
    __builtin_prefetch(rows + row * pitch + values_done % kDepth, 0, 2);
  }

  template <class Format, class T>
  HWY_INLINE void unpack_n_major(const Slab<T>& w, int column, int depth) {
    const int columns = std::clamp(w.rows - column, 0, kLanes);
    const auto load = [&](int k) HWY_ATTR {
      constexpr hn::Rebind<hwy::UnsignedFromSize<sizeof(T)>, decltype(kU32)> kBits;
      if (k >= depth || columns == 0) return hn::Zero(kBits);
      if (w.row_stride == 1 && columns == kLanes) return load_bits(kBits, w.at(column, k));
      T staged[kLanes] = {};
      for (int i = 0; i < columns; ++i) staged[i] = *w.at(column + i, k);
      return load_bits(kBits, staged);
    };
    for (int k = 0; k < round_up(depth, kPaddedDepth); k += kPerWord<T>) {
      if constexpr (sizeof(T) == 4) {
        put<Format, T>(load(k), k, column);
      } else {
        const U32 second = hn::ShiftLeft<16>(hn::PromoteTo(kU32, load(k + 1)));
        put<Format, T>(hn::Or(hn::PromoteTo(kU32, load(k)), second), k, column);
      }
    }
  }

  // Each word holds a column's values from `k` on.
  template <class Format, class T>
  HWY_INLINE void put(U32 words, std::int64_t k, int column) {
    if constexpr (sizeof(T) == 4) {
      hn::Store(hn::BitCast(kF32, words), kF32, values[k] + column);
    } else {
      const U32 second = hn::And(words, hn::Set(kU32, 0xFFFF0000U));
      hn::Store(widen_upper<T>(hn::ShiftLeft<16>(words)), kF32, values[k] + column);
      hn::Store(widen_upper<T>(second), kF32, values[k + 1] + column);
      hn::Store(exponents_of<Format, T>(hn::BitCast(kI16, words)), kI16, exponents[k / 2][column]);
    }
  }
};

#endif

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
