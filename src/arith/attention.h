// What attention computes for one query, around its chains.
//
// Keys are counted from the first that the query's row has. They go through an online softmax a
// tile at a time, which starts afresh with each segment; the segments are then merged in order. So
// decode can give segments to different multiprocessors, and prefill still gets its bits. A key
// that the query does not see, before its window or after it, has a weight of exactly 0, and
// changes nothing.
#pragma once

#include <cmath>

#include "arith/elementary.h"
#include "arith/formats.h"

namespace samebits::arith {

inline constexpr int kTileKeys = 128;
inline constexpr int kSegmentTiles = 4;
inline constexpr int kSegmentKeys = kSegmentTiles * kTileKeys;
// A segment's weights go to this many running sums in turn, which the tree then joins.
inline constexpr int kWeightSums = 8;

// A scale times this, rounded to fp32, is the `rate` below: log2(e) / 128.
inline constexpr double kRatePerScale = 0x1.71547652b82fep-7;

// A NaN wins. It then makes every weight 0, and so the result NaN.
SAMEBITS_HD float top_score(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return b > a || is_nan(b) ? b : a;
#endif
}

inline constexpr float kExponentBias = 127.0F / 128;

// 2^(128 * exponent - 127), where the exponent is x * rate + offset, within 1.1e-4: finer than the
// 16 bits that it is rounded to. It is 0 from 2^-127 down and for a NaN, and at most 2.
//
// Prefill spends as long here as in the tensor cores. The exponent is counted in 128ths, so that
// the saturation which the GPU's FMA has for free is the clamp.
SAMEBITS_HD float attention_power(float x, float rate, float offset) {
  constexpr float kRounder = 0x1.8p16F - kExponentBias;  // leaves the power in the last places
#ifdef __CUDA_ARCH__
  float biased;
  asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(biased) : "f"(x), "f"(rate), "f"(offset));
#else
  const float unclamped = fmaf(x, rate, offset);
  const float biased = unclamped > 1.0F ? 1.0F : unclamped > 0.0F ? unclamped : 0.0F;
#endif
  const float shifted = biased + kRounder;
  const float rest = biased - (shifted - kRounder);
  float p = fmaf(0x1.c2a222p+16F, rest, 0x1.f00c54p+11F);
  p = fmaf(p, rest, 0x1.62f5fap+6F);
  p = fmaf(p, rest, 1.0F);
  return from_bits(to_bits(p) + (to_bits(shifted) << 23));
}

// exp(scale * (score - top)) for a score of at most `top`. It is 1 at the top.
SAMEBITS_HD float attention_weight(float score, float top, float rate) {
  return attention_power(score - top, rate, kExponentBias);
}

SAMEBITS_HD float scale_of_rate(float rate) { return rate * 0x1.62e43p+6F; }

// With a soft cap, the softmax takes this in place of the score, and the cap in place of the scale.
SAMEBITS_HD float capped_score(float score, float scale_over_cap) {
  return tanh(score * scale_over_cap);
}

// Of some keys: their top score, and the sum of their weights below it.
struct alignas(8) Weights {
  float top = -INFINITY;
  float sum = 0.0F;
};

// Joins a segment to those before it: their weights at once, and then each weighted sum of values.
class SegmentMerge {
 public:
  SegmentMerge() = default;
  SAMEBITS_HD SegmentMerge(Weights& total, const Weights& segment, float rate) {
    const float top = top_score(total.top, segment.top);
    of_total_ = attention_weight(total.top, top, rate);
    of_segment_ = attention_weight(segment.top, top, rate);
    total = {top, (*this)(total.sum, segment.sum)};
  }

  SAMEBITS_HD float operator()(float total, float segment) const {
    return fmaf(segment, of_segment_, total * of_total_);
  }

 private:
  float of_total_;
  float of_segment_;
};

// A query's results, from its weighted sums of values.
class AttentionResult {
 public:
  // For a query that has `seen` any keys. It gives zeros for 0, and NaN for a negative number. A
  // `sink`, if there is one, joins the weights last, as a scaled score that has no value.
  SAMEBITS_HD AttentionResult(const Weights& total, int seen, float rate, const float* sink)
      : total_(seen > 0 ? total : Weights{-INFINITY, 1.0F}),
        scale_(seen > 0 ? scale_of_rate(rate) : 1.0F) {
    float of_keys = 1.0F;
    if (sink != nullptr) {
      constexpr auto kRate = static_cast<float>(kRatePerScale);
      const float scaled = total_.top * scale_;
      const float top = top_score(scaled, *sink);
      of_keys = attention_weight(scaled, top, kRate);
      const float sum = fmaf(total_.sum, of_keys, attention_weight(*sink, top, kRate));
      total_ = {top, seen > 0 ? sum : 1.0F};
      scale_ = 1.0F;
    }
    if (seen < 0) total_.sum = NAN;
    factor_ = seen == 0 ? 0.0F : of_keys / total_.sum;
  }

  // The addend makes -0 into +0 and an infinity into NaN. Which of each it was could depend on
  // keys that the query does not see.
  SAMEBITS_HD float operator()(float total) const {
    return fmaf(total, factor_, fmaf(total, 0.0F, 0.0F));
  }

  // The logarithm of the sum of exp(scale * score) over the query's keys, and of exp(sink).
  SAMEBITS_HD float log_sum_exp() const {
    const float log = total_.sum > 0.0F ? log_of_normal(total_.sum) : NAN;
    return narrow<float>(fmaf(total_.top, scale_, log));
  }

 private:
  Weights total_;
  float scale_;
  float factor_;
};

}  // namespace samebits::arith
