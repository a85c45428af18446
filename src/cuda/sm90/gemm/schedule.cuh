#pragma once

#include "arith/pairs.cuh"
#include "cuda/sm90/gemm/wgmma_params.h"

namespace samebits::gpu {

struct Tile {
  int row;
  int column;
  int inner;  // the item of the batch
  int outer;
};

// The tiles of one block of a persistent grid. The producers and the consumers each walk it, and
// learn of tiles, and of where their rows end, in no other way. So a schedule may read those from
// device memory; this one has them from the host.
class DenseSchedule {
 public:
  class Iterator {
   public:
    SAMEBITS_DEVICE Iterator(const DenseSchedule& schedule, unsigned index)
        : schedule_(&schedule), index_(index) {}
    SAMEBITS_DEVICE Tile operator*() const { return schedule_->locate(index_); }
    SAMEBITS_DEVICE void operator++() { index_ += __clusterGridDimInClusters().x; }
    SAMEBITS_DEVICE bool operator!=(unsigned end) const { return index_ < end; }
    SAMEBITS_DEVICE bool exists() const { return *this != schedule_->end(); }

   private:
    const DenseSchedule* schedule_;
    unsigned index_;
  };

  SAMEBITS_DEVICE DenseSchedule(const WgmmaParams& params, int width)
      : params_(params), width_(width) {}

  SAMEBITS_DEVICE Iterator begin() const { return {*this, __clusterIdx().x}; }
  SAMEBITS_DEVICE unsigned end() const { return params_.tiling.count; }

  // The row at which a tile's matrix ends.
  SAMEBITS_DEVICE static int end_row(const WgmmaParams& params, const Tile&) { return params.m; }

  // How many tiles this block has.
  SAMEBITS_DEVICE unsigned size() const {
    return ceil_div(end() - __clusterIdx().x, __clusterGridDimInClusters().x);
  }

  // This block's place in its cluster, whose ranks run down first.
  SAMEBITS_DEVICE int rank_m() const {
    return __clusterRelativeBlockRank() & (params_.tiling.cluster_m - 1);
  }
  SAMEBITS_DEVICE int rank_n() const {
    const int column = __clusterRelativeBlockRank() >> (__ffs(params_.tiling.cluster_m) - 1);
    return column & (params_.tiling.cluster_n - 1);
  }
  SAMEBITS_DEVICE int first_shard() const {
    return (__clusterRelativeBlockRank() & (params_.tiling.split - 1)) * params_.shards;
  }

 protected:
  SAMEBITS_DEVICE Tile locate(unsigned index) const {
    const Tiling& tiling = params_.tiling;
    const unsigned per_item = tiling.down * tiling.across;
    Tile tile{};
    if (index >= per_item) {
      const unsigned item = index / per_item;
      index -= item * per_item;
      tile.outer = item / params_.inner.size;
      tile.inner = item - tile.outer * params_.inner.size;
    }
    const unsigned top = index / (tiling.band * tiling.across) * tiling.band;
    const unsigned height = lesser(tiling.down - top, tiling.band);
    index -= top * tiling.across;
    tile.row =
        ((top + index % height) * tiling.cluster_m + rank_m()) * tiling.consumers * kConsumerRows;
    tile.column = (index / height * tiling.cluster_n + rank_n()) * width_;
    // TMA is much slower at filling in what lies past an edge than at reading. So a tile that would
    // overhang moves back instead, and writes some of its neighbour's bits again.
    tile.row = lesser(tile.row, tiling.last_row);
    tile.column = lesser(tile.column, tiling.last_column);
    return tile;
  }

 private:
  const WgmmaParams& params_;
  int width_;
};

// The stages that one producer warp fills: every few of its block's.
template <class Schedule>
class ProducerCursor {
 public:
  Tile tile;
  int shard = 0;
  int stage = 0;

  SAMEBITS_DEVICE ProducerCursor(const WgmmaParams& params, const Schedule& schedule)
      : tile(*schedule.begin()), params_(&params), place_(schedule.begin()) {}

  SAMEBITS_DEVICE bool exists() const { return place_.exists(); }

  SAMEBITS_DEVICE void skip(int stages) {
    for (stage += stages; stage >= params_->stages_per_shard; stage -= params_->stages_per_shard) {
      if (++shard < params_->shards) continue;
      shard = 0;
      ++place_;
      if (exists()) tile = *place_;
    }
  }

 private:
  const WgmmaParams* params_;
  typename Schedule::Iterator place_;
};

}  // namespace samebits::gpu
