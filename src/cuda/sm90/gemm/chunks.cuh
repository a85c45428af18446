// A consumer thread's share of a tile, once it is rounded: a chunk for each few columns.
#pragma once

#include "cuda/common/pack.cuh"
#include "cuda/sm90/gemm/wgmma_params.h"

namespace samebits::gpu {

// A thread's values in kChunkColumns of a tile.
template <class Config>
using Chunk = Pack<typename Config::Out, Config::kChunkColumns / 2>;

template <class Config>
using TileChunks = Chunk<Config>[Config::kChunks];

template <class Config, class Visit>
SAMEBITS_DEVICE void for_each_chunk(Visit visit) {
#pragma unroll
  for (int i = 0; i < Config::kChunks; ++i) visit(i);
}

// Registers cannot be indexed.
template <class Config>
SAMEBITS_DEVICE Chunk<Config> chunk_at(const TileChunks<Config>& chunks, int index) {
  Chunk<Config> chunk = chunks[0];
  for_each_chunk<Config>([&](int i) {
    const Chunk<Config> other = chunks[i];
    if (i > 0 && i == index) chunk = other;
  });
  return chunk;
}

// A warp's chunks in shared memory, in an order that only it reads. `place` is this lane's.
template <class Config>
struct SharedChunks {
  static constexpr int kVectors = sizeof(Chunk<Config>) / sizeof(uint4);
  struct Vectors {
    uint4 of[kVectors];
  };

  uint4* place;

  SAMEBITS_DEVICE Chunk<Config> read(int index) const {
    Vectors vectors;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors.of[i] = place[(index * kVectors + i) * 32];
    return arith::reinterpret<Chunk<Config>>(vectors);
  }

  SAMEBITS_DEVICE void write(int index, const Chunk<Config>& chunk) const {
    const auto vectors = arith::reinterpret<Vectors>(chunk);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) place[(index * kVectors + i) * 32] = vectors.of[i];
  }
};

}  // namespace samebits::gpu
