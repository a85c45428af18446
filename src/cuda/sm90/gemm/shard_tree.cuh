// The tree over a tile's shards, kept off the tensor cores' critical path.
//
// Between two chains, all that happens is that the accumulator is rounded into the tree's lowest
// level. The rest is done once the next chain has started. The sum is carried up the levels that
// are in registers; and when those make a whole subtree, it is settled a chunk of columns at a
// time: joined with the higher levels, which wait in local memory, and then parked there too or
// stored.
#pragma once

#include "arith/tree.h"
#include "cuda/common/pack.cuh"
#include "cuda/sm90/gemm/wgmma_params.h"
#include "cuda/sm90/wgmma.cuh"

namespace samebits::gpu {

// A thread's values of a tile.
template <class Config>
using TileValues = float[Config::kWidth / 2];

// A thread's values in kChunkColumns of a tile.
template <class Config>
using Chunk = Pack<typename Config::Out, Config::kChunkColumns / 2>;

// Indexed at run time, so in local memory. As a member it would take the registers there with it.
template <class Config>
using ParkedSubtrees = Chunk<Config>[Config::kTraits.parked_levels()][Config::kChunks];

template <class Config>
class ShardTree {
 public:
  SAMEBITS_DEVICE ShardTree(ParkedSubtrees<Config>& parked, int shards)
      : parked_(parked), shards_(shards) {}

  SAMEBITS_DEVICE bool is_settled() const { return next_chunk_ == Config::kChunks; }

  // Takes a finished chain. The tree must be settled, and `carry` comes next.
  SAMEBITS_DEVICE void push(const TileValues<Config>& chain, int shard) {
    auto& sum = levels_[0];
    if (shard % 2 == 0) {
      for_each_chunk([&](int i) { sum[i] = round(chain, i); });
    } else {
      for_each_chunk([&](int i) { sum[i] = sum[i] + round(chain, i); });
    }
    shard_ = shard;
  }

  // Before the first push it does nothing.
  SAMEBITS_DEVICE void carry() {
    auto& sum = levels_[0];
    const bool is_last = shard_ + 1 == shards_;
    bool rising = shard_ % 2 == 1 || is_last;
#pragma unroll
    for (int level = 1; level < kLevels; ++level) {
      if (rising && (shard_ >> level & 1) != 0) {
        for_each_chunk([&](int i) { sum[i] = levels_[level][i] + sum[i]; });
      } else if (rising && !is_last) {
        asm volatile("");  // keeps this a branch, where selects would cost every shard
        for_each_chunk([&](int i) { levels_[level][i] = sum[i]; });
        rising = false;
      }
    }
    if (rising) next_chunk_ = 0;
  }

  // Settles one more chunk. If that completes it, calls store(chunk, its index).
  template <class Store>
  SAMEBITS_DEVICE void settle_chunk(Store store) {
    Chunk<Config> chunk = levels_[0][0];
    for_each_chunk([&](int i) {  // registers cannot be indexed
      const Chunk<Config> other = levels_[0][i];
      if (i > 0 && i == next_chunk_) chunk = other;
    });
    const int subtrees = ceil_div(shards_, 1 << kLevels);
    if (subtrees > 1) {
      const int subtree = shard_ >> kLevels;
      const arith::TreeStep step(subtree, subtrees);
#pragma unroll 1
      for (int level = step.pending - 1; level >= step.slot; --level) {
        chunk = Chunk<Config>::load_aligned(&parked_[level][next_chunk_]) + chunk;
      }
      if (subtree + 1 < subtrees) return chunk.store_aligned(&parked_[step.slot][next_chunk_++]);
    }
    store(chunk, next_chunk_++);
  }

 private:
  static constexpr int kLevels = Config::kTraits.register_levels();

  template <class Visit>
  SAMEBITS_DEVICE static void for_each_chunk(Visit visit) {
#pragma unroll
    for (int i = 0; i < Config::kChunks; ++i) visit(i);
  }

  SAMEBITS_DEVICE static Chunk<Config> round(const TileValues<Config>& chain, int index) {
    Chunk<Config> chunk;
    const float* values = chain + index * Chunk<Config>::kSize;
#pragma unroll
    for (int i = 0; i < Chunk<Config>::kSize; i += 2) {
      chunk.pairs[i / 2] = arith::narrow_pair<typename Config::Out>(values[i], values[i + 1]);
    }
    return chunk;
  }

  ParkedSubtrees<Config>& parked_;
  int shards_;
  Chunk<Config> levels_[kLevels][Config::kChunks] = {};
  int shard_ = -2;  // the last pushed
  int next_chunk_ = Config::kChunks;
};

}  // namespace samebits::gpu
