// The top of the shard tree, when the blocks of a cluster have each taken some of a tile's shards.
//
// The blocks take turns at owning a warp's rows. Every block sends its subtree for those rows to
// the owner's shared memory, and after a cluster_sync, the owner joins them in order.
#pragma once

#include "cuda/sm90/gemm/shard_tree.cuh"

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
  SAMEBITS_DEVICE bool owns_rows() const { return owner_ == __clusterRelativeBlockRank(); }

  SAMEBITS_DEVICE void send(const Chunk<Config>& chunk, int index) const {
    const auto vectors = arith::reinterpret<Vectors>(chunk);
    void* inbox = __cluster_map_shared_rank(place(__clusterRelativeBlockRank(), index), owner_);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) static_cast<uint4*>(inbox)[i * 32] = vectors.of[i];
  }

  SAMEBITS_DEVICE Chunk<Config> sum(int index) const {
    Chunk<Config> parts[kMaxSplit];
#pragma unroll
    for (int part = 0; part < kMaxSplit; ++part) {
      if (part >= parts_) break;
      Vectors vectors;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vectors.of[i] = place(part, index)[i * 32];
      parts[part] = arith::reinterpret<Chunk<Config>>(vectors);
    }
    return arith::tree(parts, parts_, [](const auto& a, const auto& b) { return a + b; });
  }

 private:
  static constexpr int kVectors = sizeof(Chunk<Config>) / 16;
  static constexpr int kWarpBytes = Config::kTraits.level_bytes() * 32;
  struct Vectors {
    uint4 of[kVectors];
  };

  SAMEBITS_DEVICE uint4* place(int part, int index) const {
    return reinterpret_cast<uint4*>(inbox_ + part * kWarpBytes) + index * kVectors * 32;
  }

  int parts_;
  int owner_;
  std::byte* inbox_;
};

}  // namespace samebits::gpu
