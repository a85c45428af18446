// The tree over a tile's shards, kept off the tensor cores' critical path.
//
// Between two chains, all that happens is that the accumulator is rounded into `top`, or added to
// it. The rest is settled a chunk of columns at a time while the next chain runs: adding the
// subtrees that wait in local memory, and then either parking the sum there or storing it.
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
    if (shard % 2 == 0) {
#pragma unroll
      for (int i = 0; i < Config::kChunks; ++i) top_[i] = round(chain, i);
    } else {
#pragma unroll
      for (int i = 0; i < Config::kChunks; ++i) top_[i] = top_[i] + round(chain, i);
    }
    shard_ = shard;
    if (shard % 2 == 1 || shard + 1 == shards_) next_chunk_ = 0;
  }

  // Settles one more chunk. If that completes it, calls store(chunk, its index).
  template <class Store>
  SAMEBITS_DEVICE void settle_chunk(Store store) {
    const arith::TreeStep step(shard_ / 2, ceil_div(shards_, 2));  // a tree of pairs of shards
#pragma unroll 1
    for (int level = step.pending - 1; level >= step.slot; --level) {
      top_[0] = Chunk<Config>::load_aligned(&parked_[level][next_chunk_]) + top_[0];
    }
    if (shard_ + 1 == shards_) {
      store(top_[0], next_chunk_);
    } else {
      top_[0].store_aligned(&parked_[step.slot][next_chunk_]);
    }
    // Registers cannot be indexed, so the chunks move up instead.
#pragma unroll
    for (int i = 1; i < Config::kChunks; ++i) top_[i - 1] = top_[i];
    ++next_chunk_;
  }

 private:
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
  Chunk<Config> top_[Config::kChunks] = {};
  int shard_ = 0;
  int next_chunk_ = Config::kChunks;
};

}  // namespace samebits::gpu
