// The tree over a tile's shards, kept off the tensor cores' critical path.
//
// Between two chains, the accumulator is rounded straight into the level in registers where it
// comes to rest. When those levels make a whole subtree, the rest is done once the next chain has
// started. The subtree is settled a chunk of columns at a time: joined with the parked ones, and
// then parked too or stored.
#pragma once

#include "arith/tree.h"
#include "cuda/sm90/gemm/parked_subtrees.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace samebits::gpu {

// A thread's values of a tile.
template <class Config>
using TileValues = float[Config::kWidth / 2];

template <class Config>
class ShardTree {
 public:
  SAMEBITS_DEVICE ShardTree(const ParkedSubtrees<Config>& parked, int shards)
      : parked_(parked), shards_(shards) {}

  SAMEBITS_DEVICE bool is_settled() const { return next_chunk_ == Config::kChunks; }

  // Takes a finished chain. The tree must be settled. If it then is not, `carry` comes next.
  SAMEBITS_DEVICE void push(TileValues<Config>& chain, int shard) {
    const bool is_last = shard + 1 == shards_;
    shard_ = shard;
    if (shard % 2 == 0) {
      add<0, 0>(chain);
      if (is_last) next_chunk_ = 0;
    } else if (kLevels > 1 && !is_last && (shard & 2) == 0) {
      add<1, 1>(chain);
    } else if (kLevels > 2 && !is_last && (shard & 4) == 0) {
      add<2, 2>(chain);
    } else {
      add<1, 0>(chain);
      next_chunk_ = 0;
    }
  }

  // Joins the levels in registers, in the lowest.
  SAMEBITS_DEVICE void carry() {
#pragma unroll
    for (int level = 1; level < kLevels; ++level) {
      if ((shard_ >> level & 1) == 0) continue;
      asm volatile("");  // keeps this a branch, where selects would cost every tile
      for_each_chunk<Config>([&](int i) { levels_[0][i] = levels_[level][i] + levels_[0][i]; });
    }
  }

  // Settles one more chunk. If that completes it, calls store(chunk, its index).
  template <class Store>
  SAMEBITS_DEVICE void settle_chunk(Store store) {
    Chunk<Config> chunk = chunk_at<Config>(levels_[0], next_chunk_);
    const arith::TreeStep step(shard_ >> kLevels, ((shards_ - 1) >> kLevels) + 1);
#pragma unroll 1
    for (int level = step.pending - 1; level >= step.slot; --level) {
      chunk = parked_.read(level, next_chunk_) + chunk;
    }
    if (shard_ + 1 < shards_) {
      parked_.write(step.slot, next_chunk_++, chunk);
    } else {
      store(chunk, next_chunk_++);
    }
  }

  // In place of `carry` and settling, after a block's last shard, when there is no chain to hide
  // in.
  SAMEBITS_DEVICE TileChunks<Config>& finish() {
    carry();
#pragma unroll 1
    for (int level = __popc(shard_ >> kLevels) - 1; level >= 0; --level) {
      for_each_chunk<Config>(
          [&](int i) { levels_[0][i] = parked_.read(level, i) + levels_[0][i]; });
    }
    return levels_[0];
  }

 private:
  static constexpr int kLevels = Config::kTraits.register_levels();
  static_assert(kLevels <= 3);

  SAMEBITS_DEVICE static Chunk<Config> round(const TileValues<Config>& chain, int index) {
    Chunk<Config> chunk;
    const float* values = chain + index * Chunk<Config>::kSize;
#pragma unroll
    for (int i = 0; i < Chunk<Config>::kSize; i += 2) {
      chunk.pairs[i / 2] = arith::narrow_pair<typename Config::Out>(values[i], values[i + 1]);
    }
    return chunk;
  }

  // Level kTo becomes the sum of the chain and the lowest kCount levels.
  template <int kCount, int kTo>
  SAMEBITS_DEVICE void add(TileValues<Config>& chain) {
    if constexpr (kTo < kLevels) {
      fence_registers(chain);  // or all branches would share one rounding, in registers of its own
      for_each_chunk<Config>([&](int i) {
        Chunk<Config> sum = round(chain, i);
#pragma unroll
        for (int level = 0; level < kCount; ++level) sum = levels_[level][i] + sum;
        levels_[kTo][i] = sum;
      });
    }
  }

  ParkedSubtrees<Config> parked_;
  int shards_;
  TileChunks<Config> levels_[kLevels] = {};
  int shard_ = 0;  // the last pushed
  int next_chunk_ = Config::kChunks;
};

}  // namespace samebits::gpu
