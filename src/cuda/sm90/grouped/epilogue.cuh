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

  SAMEBITS_DEVICE static auto activated(const Chunk<Config>& chunk) {
    if constexpr (Config::kGates) {
      constexpr int kPairs = kGatesInChunk / 4;
      Pack<Out, 2 * kPairs> result;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const auto [low, high] = arith::widen_pair(chunk.pairs[i]);
        const auto gates = arith::narrow_pair<Out>(arith::silu_without_branch(low),
                                                   arith::silu_without_branch(high));
        result.pairs[i] = arith::multiply_pairs(gates, chunk.pairs[kPairs + i]);
      }
      return result;
    } else {
      return chunk;
    }
  }
};

}  // namespace samebits::gpu
