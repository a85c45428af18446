// One token's attention to one segment, by a whole thread block.
//
// A token has too few rows to share out. So the warps share a tile's keys for its scores and
// weights, and then its columns for the weighted sums, each of which stays one chain.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "arith/tree.h"
#include "cuda/common/mma_sync.cuh"
#include "cuda/sm90/attention/decode/tile_ring.cuh"

namespace samebits::gpu::attention::decode {

// A thread has one row of each of kBands bands of eight, and shares it with three neighbours.
SAMEBITS_DEVICE int own_row(int band) { return band * 8 + lane() / 4; }

// This thread's share of a token's weighted sums: pairs of columns that lie eight apart.
template <class Config, int kBands>
struct Sums {
  static constexpr int kPairs = Config::kHeadSize / kWarps / 8;

  arith::Weights weights[kBands];
  float values[kPairs][4] = {};  // a pair for each band

  SAMEBITS_DEVICE static int column(int warp, int pair) {
    return (warp * kPairs + pair) * 8 + lane() % 4 * 2;
  }
};

template <class Config, int kBands>
class Segments {
  using T = typename Config::Element;
  using Result = Sums<Config, kBands>;

 public:
  struct Memory {
    typename TileRing<Config>::Memory ring;
    float4 weights[kWarps][kBands][32];  // a warp's keys are one step of the weighted sums
    float tops[kBands * 8][kWarps];
  };

  // Rows past the group repeat its last.
  SAMEBITS_DEVICE Segments(Memory& memory, int warp, const AttentionProblem& p, const T* first_q)
      : memory_(memory),
        warp_(warp),
        rate_(p.rate),
        scale_over_cap_(Config::has_cap(p) ? p.scale_over_cap : 0.0F) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const auto* pairs = reinterpret_cast<const std::uint32_t*>(
          first_q + min(own_row(band), p.group - 1) * p.q.head_stride);
#pragma unroll
      for (int i = 0; i < 2 * kScoreSteps; ++i) {
        q_[i / 2][i % 2 * 2 + band] =
            i / 2 * kHeadStep < Config::head_size(p) ? pairs[4 * i + lane() % 4] : 0;
      }
    }
  }

  // The ring is free again when this returns.
  SAMEBITS_DEVICE Result attend(TileRing<Config>& ring) const {
    Result result;
    float sums[kBands][2] = {};
#pragma unroll 1
    for (int entry = 0; entry < ring.kSlots; ++entry) ring.load(entry);
#pragma unroll 1
    for (int entry = 0; entry < ring.entries(); entry += 2) {
      Scores scores = {};
      score(scores, ring.wait_for(entry));
      hide(scores, ring.present(), entry / 2 * kTileKeys);
      share_tops(scores, ring.has_lost_keys());
      ring.load(entry + ring.kSlots);  // no other warp has read these rows of k
      __syncthreads();
      weigh(scores, result, sums);
      __syncthreads();
      add_values(ring.wait_for(entry + 1), result, sums);
      __syncthreads();
      ring.load(entry + 1 + ring.kSlots);
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      result.weights[band].sum = over_row(sums[band][0] + sums[band][1], arith::Plus{});
    }
    return result;
  }

 private:
  static constexpr int kScoreSteps = Config::kHeadSize / 16;
  static_assert(kWarpKeys == 16 && arith::kWeightSums == 8);

  using Scores = float[2][4];  // for each eight keys, a pair for each band

  SAMEBITS_DEVICE static float larger(float a, float b) { return arith::top_score(a, b); }

  SAMEBITS_DEVICE void score(Scores& scores, Tile<Config::kHeadSize>& k) const {
#pragma unroll
    for (int step = 0; step < kScoreSteps; step += 2) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::byte* row =
            k.chunk(warp_ * kWarpKeys + half * 8 + lane() % 8, 2 * step + lane() / 8);
        std::uint32_t b[4];
        cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), b[0], b[1],
                                      b[2], b[3]);
        mma_step<T>(scores[half], q_[step], b[0], b[1]);
        mma_step<T>(scores[half], q_[step + 1], b[2], b[3]);
      }
    }
    if (!unlikely(scale_over_cap_ != 0.0F)) return;
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      float& score = scores[i % 2][i / 2];
      score = arith::capped_score(score, scale_over_cap_);
    }
  }

  SAMEBITS_DEVICE void hide(Scores& scores, KeySpan seen, int first_of_tile) const {
    const int own = first_of_tile + warp_ * kWarpKeys + lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int key = i / 4 * 8 + i % 2;
      const bool is_early = !Config::kIsPlain && key < seen.first - own;
      if (is_early || key >= seen.end - own) scores[i / 4][i % 4] = -INFINITY;
    }
  }

  SAMEBITS_DEVICE void share_tops(const Scores& scores, bool is_spoiled) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const auto of_half = [&](int half) {
        return larger(scores[half][2 * band], scores[half][2 * band + 1]);
      };
      const float top = over_row(larger(of_half(0), of_half(1)), larger);
      if (lane() % 4 == 0) memory_.tops[own_row(band)][warp_] = is_spoiled ? NAN : top;
    }
  }

  // Also brings the sums over the earlier tiles to the scale of these weights.
  SAMEBITS_DEVICE void weigh(const Scores& scores, Result& result, float (&sums)[kBands][2]) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const auto of_warps = Pack<float, kWarps>::load_aligned(memory_.tops[own_row(band)]);
      float tops[kWarps];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) tops[warp] = of_warps[warp];
      float& top = result.weights[band].top;
      const float before = top;
      top = larger(top, arith::tree(tops, kWarps, larger));
      const auto weight = [&](int half, int i) {
        return arith::attention_weight(scores[half][2 * band + i], top, rate_);
      };
      memory_.weights[warp_][band][lane()] = {weight(0, 0), weight(0, 1), weight(1, 0),
                                              weight(1, 1)};
      const float rescale = arith::attention_weight(before, top, rate_);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        sums[band][i] *= rescale;
#pragma unroll
        for (int pair = 0; pair < Result::kPairs; ++pair)
          result.values[pair][2 * band + i] *= rescale;
      }
    }
  }

  // Every warp reads all the weights, and so it also adds them up.
  SAMEBITS_DEVICE void add_values(Tile<Config::kHeadSize>& v, Result& result,
                                  float (&sums)[kBands][2]) const {
#pragma unroll
    for (int step = 0; step < kWarps; step += 2) {
      std::uint32_t a[2][4] = {};
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        const int band = i % kBands;
        const float4 weights = memory_.weights[step + i / kBands][band][lane()];
        sums[band][0] = sums[band][0] + weights.x + weights.z;
        sums[band][1] = sums[band][1] + weights.y + weights.w;
        a[i / kBands][band] = arith::narrow_pair<T>(weights.x, weights.y).bits;
        a[i / kBands][2 + band] = arith::narrow_pair<T>(weights.z, weights.w).bits;
      }
#pragma unroll
      for (int pair = 0; pair < Result::kPairs; ++pair) {
        const std::byte* row = v.chunk(step * kWarpKeys + lane(), warp_ * Result::kPairs + pair);
        std::uint32_t b[4];
        cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(row), b[0], b[1],
                                      b[2], b[3]);
        mma_step<T>(result.values[pair], a[0], b[0], b[1]);
        mma_step<T>(result.values[pair], a[1], b[2], b[3]);
      }
    }
  }

  Memory& memory_;
  int warp_;
  float rate_;
  float scale_over_cap_;
  std::uint32_t q_[kScoreSteps][4] = {};
};

}  // namespace samebits::gpu::attention::decode
