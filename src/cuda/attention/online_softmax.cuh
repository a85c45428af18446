// The softmax over a segment's tiles, on the tensor cores' accumulators. A thread has parts of two
// rows, and shares each with three neighbours.
#pragma once

#include "arith/tree.h"
#include "cuda/attention/work.h"
#include "cuda/common/warp.cuh"

namespace samebits::gpu::attention {

using Scores = float[kTileKeys / 2];

struct SegmentWeights {
  arith::Weights of[2];
};

class OnlineSoftmax {
 public:
  SAMEBITS_DEVICE explicit OnlineSoftmax(float rate) : rate_(rate) {}

  template <int kCount>
  SAMEBITS_DEVICE static void cap(float (&scores)[kCount], float scale_over_cap) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = arith::capped_score(scores[i], scale_over_cap);
  }

  SAMEBITS_DEVICE void raise_top(const Scores& scores) {
    const auto larger = [](float a, float b) { return arith::top_score(a, b); };
    float tops[8];
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i)
      tops[i % 8] = i < 8 ? scores[i] : larger(tops[i % 8], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float* own = tops + 2 * row;
      const float of_tile = larger(larger(own[0], own[1]), larger(own[4], own[5]));
      const float top = over_row(larger(of_tile, top_[row]), larger);
      rescale_[row] = arith::attention_weight(top_[row], top, rate_);
      top_[row] = top;
    }
  }

  SAMEBITS_DEVICE void rescale_sums() { rescale(sums_); }

  // Those of the pairs from `first` on, which lie where the next product wants its rows.
  template <class T, int kPairs>
  SAMEBITS_DEVICE void weigh(std::uint32_t (&weights)[kPairs], const Scores& scores, int first) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int pair = first + i;
      const int row = pair % 2;
      const float low = arith::attention_weight(scores[2 * pair], top_[row], rate_);
      const float high = arith::attention_weight(scores[2 * pair + 1], top_[row], rate_);
      weights[i] = arith::narrow_pair<T>(low, high).bits;
      sums_[2 * row] += low;
      sums_[2 * row + 1] += high;
    }
  }

  // Brings sums over the earlier tiles to the scale of the last one's weights.
  template <int kCount>
  SAMEBITS_DEVICE void rescale(float (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= rescale_[row_of(i)];
  }

  // The next tile starts a new segment.
  SAMEBITS_DEVICE SegmentWeights end_segment() {
    static_assert(arith::kWeightSums == 8, "two in each of a row's four threads");
    SegmentWeights ended;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      ended.of[row] = {top_[row], over_row(sums_[2 * row] + sums_[2 * row + 1], arith::Plus{})};
      top_[row] = -INFINITY;
      sums_[2 * row] = sums_[2 * row + 1] = 0.0F;
    }
    return ended;
  }

 private:
  float rate_;
  float top_[2] = {-INFINITY, -INFINITY};
  float rescale_[2] = {};
  float sums_[4] = {};
};

}  // namespace samebits::gpu::attention
