// `dequantize` to bf16 for a word of four MXFP8 values, whose scale is byte `index` of `scales`.
// The result is two pairs. Hopper has no instruction for it.
#pragma once

#include <cstdint>

#include "arith/pairs.cuh"

namespace samebits::arith {

namespace detail {

// Each nibble of `selector` picks a byte of `word`: 4 is a zero, and 8 more is a byte's sign.
SAMEBITS_DEVICE std::uint32_t pick_bytes(std::uint32_t word, std::uint32_t selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
  return word;
}

// A pair of a word, with its bits moved into bf16's fields. That makes it 2^-120 of its value,
// subnormals included, and makes a NaN an ordinary number.
SAMEBITS_DEVICE Pair<BFloat16> in_bf16_fields(std::uint32_t word, int pair) {
  return {pick_bytes(word, pair == 0 ? 0x9180 : 0xB3A2) * 16 & 0x87F087F0U};
}

// Bit 7 of some byte is set if any of the word is a NaN, whose low bits alone carry into its sign.
SAMEBITS_DEVICE std::uint32_t nan_flags(std::uint32_t word) { return (word + 0x01010101U) ^ word; }

}  // namespace detail

// One multiplication for each pair. That is right unless a value is NaN or a scale is above 1.
class OrdinaryWords {
 public:
  // For each word of scales that is used.
  SAMEBITS_DEVICE void note_scales(std::uint32_t scales) { flags_ |= scales; }

  SAMEBITS_DEVICE uint2 widen(std::uint32_t word, std::uint32_t scales, int index) {
    flags_ |= detail::nan_flags(word);
    const Pair<BFloat16> factor{detail::pick_bytes(scales, 0x4040 + index * 0x0101) * 128 +
                                120 * 0x00800080U};
    return {multiply_pairs(detail::in_bf16_fields(word, 0), factor).bits,
            multiply_pairs(detail::in_bf16_fields(word, 1), factor).bits};
  }

  // Whether all that was widened was ordinary.
  SAMEBITS_DEVICE bool all_were() const { return (flags_ & 0x80808080U) == 0; }

 private:
  std::uint32_t flags_ = 0;
};

// For a product only: a NaN spoils its whole word, as it will the whole chain.
SAMEBITS_DEVICE uint2 widen_any_word(std::uint32_t word, std::uint32_t scales, int index) {
  asm volatile(""
               : "+r"(word), "+r"(scales));  // or the usual path would keep its steps for this one
  const bool has_nan = (detail::nan_flags(word) & 0x80808080U) != 0;
  const float scale =
      widen(E8M0{has_nan ? E8M0::kNan : static_cast<std::uint8_t>(scales >> 8 * index)});
  const auto widen_pair = [&](int pair) {
    const auto value = multiply_pairs(detail::in_bf16_fields(word, pair),
                                      narrow_pair<BFloat16>(0x1p120F, 0x1p120F));
    const auto wide =
        reinterpret<__nv_bfloat162>(multiply_pairs(value, narrow_pair<BFloat16>(scale, scale)));
    const auto largest = __floats2bfloat162_rn(kLargest<BFloat16>, kLargest<BFloat16>);
    return reinterpret<std::uint32_t>(__hmax2_nan(__hmin2_nan(wide, largest), __hneg2(largest)));
  };
  return {widen_pair(0), widen_pair(1)};
}

}  // namespace samebits::arith
