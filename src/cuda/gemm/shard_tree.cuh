// The tree over a tile's shards, kept off the tensor cores' critical path.
//
// Between two chains, all that happens is in registers: the accumulator is rounded and joins the
// lowest levels of the tree. When those make a whole subtree, it is settled a chunk of columns at a
// time while the next chain runs: joined with the higher levels, which wait in local memory, and
// then either parked there too or stored.
#pragma once

#include "arith/tree.h"
#include "cuda/gemm/accumulator.cuh"
#include "cuda/pack.cuh"

namespace samebits::gpu {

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

  // Takes a finished chain. The tree must be settled.
  SAMEBITS_DEVICE void push(const Accumulator<Config>& chain, int shard) {
    auto& sum = levels_[0];
    const bool is_last = shard + 1 == shards_;
    if (shard % 2 == 0) {
      for_each_chunk([&](int i) { sum[i] = round(chain, i); });
      if (!is_last) return;
    } else {
      for_each_chunk([&](int i) { sum[i] = sum[i] + round(chain, i); });
    }
    bool rising = true;
#pragma unroll
    for (int level = 1; level < kLevels; ++level) {
      if (rising && (shard >> level & 1) != 0) {
        for_each_chunk([&](int i) { sum[i] = levels_[level][i] + sum[i]; });
      } else if (rising && !is_last) {
        for_each_chunk([&](int i) { levels_[level][i] = sum[i]; });
        rising = false;
      }
    }
    subtree_ = shard >> kLevels;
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
      const arith::TreeStep step(subtree_, subtrees);
#pragma unroll 1
      for (int level = step.pending - 1; level >= step.slot; --level) {
        chunk = Chunk<Config>::load_aligned(&parked_[level][next_chunk_]) + chunk;
      }
      if (subtree_ + 1 < subtrees) return chunk.store_aligned(&parked_[step.slot][next_chunk_++]);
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

  SAMEBITS_DEVICE static Chunk<Config> round(const Accumulator<Config>& chain, int index) {
    Chunk<Config> chunk;
    const float* values = chain.values + index * Chunk<Config>::kSize;
#pragma unroll
    for (int i = 0; i < Chunk<Config>::kSize; i += 2) {
      chunk.pairs[i / 2] = arith::narrow_pair<typename Config::Out>(values[i], values[i + 1]);
    }
    return chunk;
  }

  ParkedSubtrees<Config>& parked_;
  int shards_;
  Chunk<Config> levels_[kLevels][Config::kChunks] = {};
  int subtree_ = 0;
  int next_chunk_ = Config::kChunks;
};

}  // namespace samebits::gpu
