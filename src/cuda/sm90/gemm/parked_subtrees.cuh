// Where the levels of the shard tree wait that have no room in a consumer's registers.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/common/warp.cuh"
#include "cuda/sm90/gemm/chunks.cuh"

namespace samebits::gpu {

// A stack of subtrees in local memory. If the warp's staging buffers hold a whole tile, the bottom
// one waits there instead: each chunk in the buffer that the output's chunk will leave through.
template <class Config>
class ParkedSubtrees {
 public:
  // Indexed at run time. As a member it would take the tree's registers to local memory with it.
  using Local = TileChunks<Config>[Config::kTraits.parked_levels()];

  SAMEBITS_DEVICE ParkedSubtrees(Local& local, std::byte* staging)
      : local_(local), staged_{reinterpret_cast<uint4*>(staging) + lane()} {}

  SAMEBITS_DEVICE Chunk<Config> read(int level, int index) const {
    if (kUsesStaging && level == 0) return staged_.read(index);
    return Chunk<Config>::load_aligned(&local_[level][index]);
  }

  SAMEBITS_DEVICE void write(int level, int index, const Chunk<Config>& chunk) const {
    if (!kUsesStaging || level > 0) return chunk.store_aligned(&local_[level][index]);
    cute::tma_store_wait<0>();  // for the tile before to leave
    __syncwarp();
    staged_.write(index, chunk);
  }

 private:
  // An epilogue that defers tiles has the one before in those buffers.
  static constexpr bool kUsesStaging = Config::kTraits.parks_in_staging() && !Config::kDefersTiles;

  Local& local_;
  SharedChunks<Config> staged_;
};

}  // namespace samebits::gpu
