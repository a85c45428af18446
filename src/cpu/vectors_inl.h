// Short names for the vectors that the chain works in. Included once for each target.

#if defined(SAMEBITS_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SAMEBITS_CPU_VECTORS_INL_H
#undef SAMEBITS_CPU_VECTORS_INL_H
#else
#define SAMEBITS_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr int kLanes = HWY_LANES(float);

#if HWY_TARGET != HWY_SCALAR

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<std::int32_t> kI32;
inline constexpr hn::ScalableTag<std::uint32_t> kU32;
inline constexpr hn::ScalableTag<std::int16_t> kI16;
using F32 = hn::Vec<decltype(kF32)>;
using I32 = hn::Vec<decltype(kI32)>;
using U32 = hn::Vec<decltype(kU32)>;
using I16 = hn::Vec<decltype(kI16)>;

// How many values share a 32-bit word, and so a lane. The first is in its low bits.
template <class T>
inline constexpr int kPerWord = sizeof(std::uint32_t) / sizeof(T);
template <class T>
inline constexpr int kPerVector = kLanes * kPerWord<T>;

// From memory of any type and alignment.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_bits(Tag tag, const void* from) {
  const hn::Repartition<std::uint8_t, Tag> bytes;
  return hn::BitCast(tag, hn::LoadU(bytes, static_cast<const std::uint8_t*>(from)));
}

#endif

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
