// The top of the shard tree, when the blocks of a cluster have each taken some of a tile's shards.
//
// The blocks take turns at owning a warp's rows. Every block sends its subtree for those rows to
// the owner's shared memory, and after a cluster_sync, the owner joins them in order.
#pragma once

#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/gemm/chunks.cuh"

namespace samebits::gpu {

template <class Config>
class SplitK {
 public:
  SAMEBITS_DEVICE SplitK(const WgmmaParams& params, std::byte* shared, int warp)
      : parts_(params.tiling.split),
        owner_(warp & (parts_ - 1)),
        inbox_(shared + params.shared.inbox_offset + (warp - owner_) * kWarpBytes +
               threadIdx.x % 32 * 16) {}

  SAMEBITS_DEVICE bool is_active() const { return Config::kTraits.can_split() && parts_ > 1; }

  // Returns whether this block owns the warp's rows. If so, `chunks` become their whole sum. The
  // block's other warps have to call cluster_sync.
  SAMEBITS_DEVICE bool join(TileChunks<Config>& chunks) const {
    const int rank = __clusterRelativeBlockRank();
    const SharedChunks<Config> inbox{
        static_cast<uint4*>(__cluster_map_shared_rank(place(rank), owner_))};
    for_each_chunk<Config>([&](int i) { inbox.write(i, chunks[i]); });
    cluster_sync();
    if (rank != owner_) return false;
    const auto sum_of_two = [&](int first, int i) {
      return SharedChunks<Config>{place(first)}.read(i) +
             SharedChunks<Config>{place(first + 1)}.read(i);
    };
    static_assert(kMaxSplit == 4);
    for_each_chunk<Config>([&](int i) { chunks[i] = sum_of_two(0, i); });
    if (parts_ == kMaxSplit) {
      for_each_chunk<Config>([&](int i) { chunks[i] = chunks[i] + sum_of_two(2, i); });
    }
    return true;
  }

 private:
  static constexpr int kWarpBytes = Config::kTraits.level_bytes() * 32;

  SAMEBITS_DEVICE uint4* place(int part) const {
    return reinterpret_cast<uint4*>(inbox_ + part * kWarpBytes);
  }

  int parts_;
  int owner_;
  std::byte* inbox_;
};

}  // namespace samebits::gpu
