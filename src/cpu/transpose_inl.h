// Transposes a square of 32-bit words in registers. Included once for each target.

#if defined(SAMEBITS_CPU_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SAMEBITS_CPU_TRANSPOSE_INL_H
#undef SAMEBITS_CPU_TRANSPOSE_INL_H
#else
#define SAMEBITS_CPU_TRANSPOSE_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

#include "cpu/vectors_inl.h"

#if HWY_TARGET != HWY_SCALAR
HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {

// Calls visit(i, column i) for each column of a square whose side is kLanes words. Its rows are
// `pitch` elements apart.
template <class T, class Visit>
HWY_INLINE void for_each_column(const T* square, int pitch, Visit visit) {
#if HWY_TARGET == HWY_AVX2
  // Shuffles between the halves of a vector are slow here, so the loads do that part.
  constexpr hn::Half<decltype(kU32)> kHalf;
  constexpr hn::ScalableTag<std::uint64_t> kU64;
  _Pragma("GCC unroll 2") for (int first = 0; first < kLanes; first += 4) {
    U32 rows[4];
    for (int i = 0; i < 4; ++i) {
      const T* from = square + i * pitch + first * kPerWord<T>;
      rows[i] = hn::Combine(kU32, load_bits(kHalf, from + 4 * pitch), load_bits(kHalf, from));
    }
    const auto emit = [&](int i, U32 upper_rows, U32 lower_rows) HWY_ATTR {
      const auto upper = hn::BitCast(kU64, upper_rows);
      const auto lower = hn::BitCast(kU64, lower_rows);
      visit(i, hn::BitCast(kU32, hn::InterleaveLower(kU64, upper, lower)));
      visit(i + 1, hn::BitCast(kU32, hn::InterleaveUpper(kU64, upper, lower)));
    };
    emit(first, hn::InterleaveLower(kU32, rows[0], rows[1]),
         hn::InterleaveLower(kU32, rows[2], rows[3]));
    emit(first + 2, hn::InterleaveUpper(kU32, rows[0], rows[1]),
         hn::InterleaveUpper(kU32, rows[2], rows[3]));
  }
#else
  // A round deals the even words of the whole square into its first half and the odd ones into its
  // second. That rotates the bits of each word's index by one, so the row's bits and the column's
  // have changed places after log2(side) rounds.
  U32 rows[2][kLanes];
  _Pragma("GCC unroll 16") for (int i = 0; i < kLanes; ++i) {
    rows[0][i] = load_bits(kU32, square + i * pitch);
  }
  int now = 0;
  _Pragma("GCC unroll 4") for (int done = 1; done < kLanes; done *= 2, now ^= 1) {
    _Pragma("GCC unroll 8") for (int i = 0; i < kLanes / 2; ++i) {
      rows[now ^ 1][i] = hn::ConcatEven(kU32, rows[now][2 * i + 1], rows[now][2 * i]);
      rows[now ^ 1][i + kLanes / 2] = hn::ConcatOdd(kU32, rows[now][2 * i + 1], rows[now][2 * i]);
    }
  }
  _Pragma("GCC unroll 16") for (int i = 0; i < kLanes; ++i) visit(i, rows[now][i]);
#endif
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
