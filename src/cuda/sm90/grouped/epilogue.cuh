// The way out for a product whose groups divide M: it stops at a group's last row, and may gate.
#pragma once

#include "arith/activations.h"
#include "cuda/sm90/gemm/epilogue.cuh"
#include "cuda/sm90/grouped/params.h"

namespace samebits::gpu {

template <class Config>
class RowGroupEpilogue : Epilogue<Config> {
 public:
  using Epilogue<Config>::Epilogue;
  using Epilogue<Config>::finish;

  SAMEBITS_DEVICE void join_addend(TileValues<Config>& chain, const Tile& tile) const {
    if constexpr (!Config::kGates) Epilogue<Config>::join_addend(chain, tile);
  }

  SAMEBITS_DEVICE void store(const Tile& tile, const Chunk<Config>& chunk, int index) {
    if (this->is_past_edge(tile)) return;
    const auto values = activated(chunk);
    this->store_staged(values, [&](const std::byte* buffer) {
      const ClippedBox box(this->first_row(tile), tile.end);
      cute::SM90_TMA_STORE_4D::copy(&this->out_map(), buffer,
                                    tile.column + index * 2 * values.kSize, box.row, box.end,
                                    int{ClippedBox::kFar});
    });
  }

  SAMEBITS_DEVICE void store_last(const Tile& tile, const TileChunks<Config>& chunks) {
#pragma unroll 1
    for (int i = 0; i < Config::kChunks; ++i) store(tile, chunk_at<Config>(chunks, i), i);
  }

 private:
  using Out = typename Config::Out;

  static constexpr int kGatePairs = kGatesInChunk / 4;

  template <float (*kSilu)(float)>
  SAMEBITS_DEVICE static auto gated(const Chunk<Config>& chunk) {
    Pack<Out, 2 * kGatePairs> result;
#pragma unroll
    for (int i = 0; i < kGatePairs; ++i) {
      const auto [low, high] = arith::widen_pair(chunk.pairs[i]);
      result.pairs[i] = arith::multiply_pairs(arith::narrow_pair<Out>(kSilu(low), kSilu(high)),
                                              chunk.pairs[kGatePairs + i]);
    }
    return result;
  }

  // One stage's products hide only part of this, so the usual gates take the shorter formula.
  SAMEBITS_DEVICE static auto activated(const Chunk<Config>& chunk) {
    if constexpr (Config::kGates) {
      auto largest = chunk.pairs[0];
#pragma unroll
      for (int i = 1; i < kGatePairs; ++i) {
        largest = arith::larger_magnitudes(largest, chunk.pairs[i]);
      }
      const auto [low, high] = arith::widen_pair(largest);
      const bool is_usual = fabsf(low) <= arith::kSiluLimit && fabsf(high) <= arith::kSiluLimit;
      if (unlikely(!__all_sync(~0U, is_usual))) return gated<arith::silu_without_branch>(chunk);
      return gated<arith::silu_within_limit>(chunk);
    } else {
      return chunk;
    }
  }
};

}  // namespace samebits::gpu
