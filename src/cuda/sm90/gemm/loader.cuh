// The producer's side: which boxes of x and w make up a stage, and to which blocks they go.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/sm90/gemm/schedule.cuh"

namespace samebits::gpu {

// Where a stage begins in the operands' maps, and where it goes.
struct StageCopy {
  int shard;
  int k;
  std::byte* to;
  std::uint64_t* barrier;
};

template <class Config>
class Loader {
 public:
  SAMEBITS_DEVICE Loader(const WgmmaParams& params, const typename Config::Schedule& schedule)
      : p_(params), first_shard_(schedule.first_shard()) {
    const Tiling& tiling = params.tiling;
    // Blocks across the cluster share x, and blocks down it share w.
    x_first_ = (kXKMajor ? params.shared.x_rows : kBlockK) / tiling.cluster_n * schedule.rank_n();
    w_first_ = (kKMajor ? Config::kWidth : Config::kBlockK) / tiling.cluster_m * schedule.rank_m();
    for (int i = 0; i < tiling.cluster_n; ++i) {
      x_mask_ |= 1U << (i * tiling.cluster_m + schedule.rank_m());
    }
    w_mask_ = ((1U << tiling.cluster_m) - 1) << (schedule.rank_n() * tiling.cluster_m);
  }

  SAMEBITS_DEVICE void prefetch_descriptors() const {
    cute::prefetch_tma_descriptor(&p_.x_map);
    cute::prefetch_tma_descriptor(&p_.w_map);
    if (p_.staged) cute::prefetch_tma_descriptor(&p_.out_map);
  }

  // Starts this block's share of a stage's weights, counted over all shards, on their way to L2.
  // That is safe even while another kernel writes them, because all of the GPU's writes go through
  // L2.
  SAMEBITS_DEVICE void prefetch_weights(const Tile& tile, int stage) const {
    const int shard = stage / p_.stages_per_shard;
    const auto prefetch = [&](const CUtensorMap& map, int, int first, int second, int inner,
                              int outer) {
      cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&map, first, second, first_shard_ + shard, inner,
                                             outer);
    };
    const int k = (stage - shard * p_.stages_per_shard) * Config::kDepth * kBlockK;
    if (p_.transposes) {
      for_each_x_box(tile, k, prefetch);
    } else {
      for_each_w_box(tile, k, prefetch);
    }
  }

  SAMEBITS_DEVICE void load(const Tile& tile, int shard, int stage, std::byte* to,
                            std::uint64_t* barrier) const {
    const StageCopy copy{shard, stage * Config::kDepth * kBlockK, to, barrier};
    if (kWeightsAreX) load_x(tile, copy);  // the weights have further to come
    if (Config::kFormat != OperandFormat::kMxfp8Columns) load_w(tile, copy);
    if (!kWeightsAreX) load_x(tile, copy);
  }

 protected:
  // Returns a visitor for the boxes of one operand.
  SAMEBITS_DEVICE auto copier(const StageCopy& stage, bool shared, std::uint16_t mask,
                              bool weights) const {
    const auto hint = static_cast<std::uint64_t>(
        weights && p_.streams_weights ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
    return [=, this](const CUtensorMap& map, int offset, int first, int second, int inner,
                     int outer) {
      const int shard = first_shard_ + stage.shard;
      if (shared) {
        cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&map, stage.barrier, mask, hint, stage.to + offset,
                                               first, second, shard, inner, outer);
      } else {
        cute::SM90_TMA_LOAD_5D::copy(&map, stage.barrier, hint, stage.to + offset, first, second,
                                     shard, inner, outer);
      }
    };
  }
  SAMEBITS_DEVICE auto w_copier(const StageCopy& stage) const {
    return copier(stage, p_.tiling.cluster_m > 1, w_mask_, !p_.transposes);
  }

  SAMEBITS_DEVICE void load_x(const Tile& tile, const StageCopy& stage) const {
    for_each_x_box(tile, stage.k, copier(stage, p_.tiling.cluster_n > 1, x_mask_, p_.transposes));
  }
  SAMEBITS_DEVICE void load_w(const Tile& tile, const StageCopy& stage) const {
    for_each_w_box(tile, stage.k, w_copier(stage));
  }

  // Where a block of w lies in its stage.
  SAMEBITS_DEVICE int w_offset(int block) const {
    return Config::kDepth * p_.shared.x_rows * kXRowBytes + block * Config::kWBlockBytes;
  }

 private:
  using Hint = cute::TMA::CacheHintSm90;
  static constexpr bool kKMajor = Config::kMajor == Major::kK;
  static constexpr bool kXKMajor = Config::kMajor != Major::kMN;
  static constexpr bool kWeightsAreX = Config::kFormat == OperandFormat::kMxfp8Rows;
  static constexpr int kBlockK = Config::kBlockK;
  static constexpr int kXRowBytes = Config::kTraits.x_row_bytes();

  // These call visit(map, offset in the stage, first and second coordinate, inner and outer item).
  template <class Visit>
  SAMEBITS_DEVICE void for_each_x_box(const Tile& tile, int first_k, Visit visit) const {
    const int inner = p_.inner.moves_x ? tile.inner : 0;
    const int outer = p_.outer.moves_x ? tile.outer : 0;
#pragma unroll
    for (int block = 0; block < Config::kDepth; ++block) {
      const int k = first_k + block * kBlockK;
      const int offset = (block * p_.shared.x_rows + x_first_) * kXRowBytes;
      if constexpr (kXKMajor) {
        visit(p_.x_map, offset, k, tile.row + x_first_, inner, outer);
      } else {  // a box for each consumer, of the size that its rows would have
#pragma unroll
        for (int row = 0; row < kMaxConsumers * kConsumerRows; row += kConsumerRows) {
          if (row >= p_.shared.x_rows) break;
          visit(p_.x_map, offset + row * kXRowBytes, tile.row + row, k + x_first_, inner, outer);
        }
      }
    }
  }

  template <class Visit>
  SAMEBITS_DEVICE void for_each_w_box(const Tile& tile, int first_k, Visit visit) const {
    const int inner = p_.inner.moves_w ? tile.inner : 0;
    const int outer = p_.outer.moves_w ? tile.outer : 0;
#pragma unroll
    for (int block = 0; block < Config::kDepth; ++block) {
      const int k = first_k + block * kBlockK;
      const int offset = w_offset(block);
      if constexpr (kKMajor) {
        visit(p_.w_map, offset + w_first_ * kBlockRowBytes, k, tile.column + w_first_, inner,
              outer);
      } else {
#pragma unroll
        for (int chunk = 0; chunk < Config::kChunks; ++chunk) {
          visit(p_.w_map, offset + (chunk * kBlockK + w_first_) * Config::kChunkColumns * 2,
                tile.column + chunk * Config::kChunkColumns, k + w_first_, inner, outer);
        }
      }
    }
  }

  const WgmmaParams& p_;
  int first_shard_;
  int x_first_;
  int w_first_;
  std::uint16_t x_mask_ = 0;
  std::uint16_t w_mask_;
};

}  // namespace samebits::gpu
