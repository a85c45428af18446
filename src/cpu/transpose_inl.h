// Transposes a square of values in registers. Included once for each target.

#if defined(SAMEBITS_CPU_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SAMEBITS_CPU_TRANSPOSE_INL_H
#undef SAMEBITS_CPU_TRANSPOSE_INL_H
#else
#define SAMEBITS_CPU_TRANSPOSE_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {

// The side of the square: as many values as a vector holds.
template <class T>
inline constexpr int kSquareSide = HWY_LANES(hwy::UnsignedFromSize<sizeof(T)>);

// A round deals the even values of the whole square into its first half and the odd ones into its
// second. That rotates the bits of each value's index by one, so the row's bits and the column's
// have changed places after log2(side) rounds.
template <class T>
HWY_INLINE void transpose_square(T* to, std::int64_t to_pitch, const T* from,
                                 std::int64_t from_pitch) {
#if HWY_TARGET == HWY_SCALAR
  static_cast<void>(to_pitch + from_pitch);
  *to = *from;
#else
  namespace hn = hwy::HWY_NAMESPACE;
  using Bits = hwy::UnsignedFromSize<sizeof(T)>;
  constexpr hn::ScalableTag<Bits> kTag;
  constexpr hn::ScalableTag<std::uint8_t> kBytes;
  constexpr int kSide = kSquareSide<T>;
  hn::Vec<decltype(kTag)> rows[2][kSide];
  _Pragma("GCC unroll 32") for (int i = 0; i < kSide; ++i) {
    const auto* row = reinterpret_cast<const std::uint8_t*>(from + i * from_pitch);
    rows[0][i] = hn::BitCast(kTag, hn::LoadU(kBytes, row));
  }
  int now = 0;
  _Pragma("GCC unroll 5") for (int done = 1; done < kSide; done *= 2, now ^= 1) {
    _Pragma("GCC unroll 16") for (int i = 0; i < kSide / 2; ++i) {
      rows[now ^ 1][i] = hn::ConcatEven(kTag, rows[now][2 * i + 1], rows[now][2 * i]);
      rows[now ^ 1][i + kSide / 2] = hn::ConcatOdd(kTag, rows[now][2 * i + 1], rows[now][2 * i]);
    }
  }
  _Pragma("GCC unroll 32") for (int i = 0; i < kSide; ++i) {
    auto* row = reinterpret_cast<std::uint8_t*>(to + i * to_pitch);
    hn::StoreU(hn::BitCast(kBytes, rows[now][i]), kBytes, row);
  }
#endif
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
