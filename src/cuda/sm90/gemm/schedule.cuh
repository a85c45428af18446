#pragma once

#include "arith/pairs.cuh"
#include "cuda/sm90/gemm/wgmma_params.h"

namespace samebits::gpu {

struct Tile {
  int row;
  int column;
  int inner;  // the item of the batch
  int outer;
  // In a grouped product: where its own range of the rows, or of K, begins and ends.
  int first = 0;
  int end = 0;
};

// The row and the column of tile `index`, where the tiles are walked in bands of `band` down.
SAMEBITS_DEVICE uint2 in_bands(unsigned index, unsigned down, int across, int band) {
  const unsigned top = index / (band * across) * band;
  const unsigned height = lesser(down - top, band);
  index -= top * across;
  return {top + index % height, index / height};
}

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
  SAMEBITS_DEVICE static int stages_per_shard(const WgmmaParams& params, const Tile&) {
    return params.stages_per_shard;
  }
  // Where a quantized product's scales are: the row that has those of a row of x, and a tile's w's.
  SAMEBITS_DEVICE static int row_of_scales(const WgmmaParams&, int row) { return row; }
  SAMEBITS_DEVICE static const TileScales& w_scales(const WgmmaParams& params, const Tile&) {
    return params.w_scales;
  }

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
    const auto [row, column] = in_bands(index, tiling.down, tiling.across, tiling.band);
    tile.row = (row * tiling.cluster_m + rank_m()) * tiling.consumers * kConsumerRows;
    tile.column = (column * tiling.cluster_n + rank_n()) * width_;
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
  unsigned passed = 0;  // the stages of the shards that it has left behind

  SAMEBITS_DEVICE ProducerCursor(const WgmmaParams& params, const Schedule& schedule)
      : tile(*schedule.begin()), params_(&params), place_(schedule.begin()) {}

  SAMEBITS_DEVICE bool exists() const { return place_.exists(); }

  SAMEBITS_DEVICE void skip(int stages) {
    stage += stages;
    for (int length; stage >= (length = Schedule::stages_per_shard(*params_, tile));
         stage -= length) {
      if (exists()) passed += length;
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
