#pragma once

#include "arith/pairs.cuh"
#include "cuda/gemm/peer_params.h"

namespace samebits::gpu {

struct Tile {
  int row;
  int column;
  int inner;  // the item of the batch
  int outer;
};

// Whose rows a rank takes at each step of a round: each starts with another's, and ends with its
// own.
SAMEBITS_DEVICE int owner_at(const PeerParams& params, int step) {
  const int owner = params.heap.rank + 1 + step;
  return owner < params.heap.world_size ? owner : owner - params.heap.world_size;
}

// The tiles of one block of a persistent grid. The producer and the consumers each walk it.
class Schedule {
 public:
  class Iterator {
   public:
    SAMEBITS_DEVICE Iterator(const Schedule& schedule, unsigned index)
        : schedule_(&schedule), index_(index) {}
    SAMEBITS_DEVICE Tile operator*() const {
      const PeerParams* peers = schedule_->peers_;
      Tile tile = schedule_->locate(index_ / schedule_->steps());
      if (peers != nullptr && peers->tiles_per_round > 1) {
        const int start = owner_at(*peers, index_ % kMaxWorldSize) * peers->rows_per_rank;
        tile.row += peers->transposes ? 0 : start;
        tile.column += peers->transposes ? start : 0;
      }
      return tile;
    }
    SAMEBITS_DEVICE void operator++() {
      const PeerParams* peers = schedule_->peers_;
      const unsigned steps = schedule_->steps();
      const unsigned step = index_ % steps;
      const bool goes_on = peers != nullptr && step + 1 < peers->tiles_per_round;
      index_ += goes_on ? 1 : __clusterGridDimInClusters().x * steps - step;
    }
    SAMEBITS_DEVICE bool operator!=(unsigned end) const {
      return index_ / schedule_->steps() < end;
    }

   private:
    const Schedule* schedule_;
    unsigned index_;
  };

  SAMEBITS_DEVICE Schedule(const WgmmaParams& params, int width) : params_(params), width_(width) {}
  SAMEBITS_DEVICE Schedule(const PeerParams& params, int width)
      : params_(params), peers_(&params), width_(width) {}

  SAMEBITS_DEVICE Iterator begin() const { return {*this, __clusterIdx().x * steps()}; }
  SAMEBITS_DEVICE unsigned end() const { return params_.tiling.count; }

  // How many stages this block fills, modulo 2^32.
  SAMEBITS_DEVICE unsigned stages() const {
    const unsigned rounds = ceil_div(end() - __clusterIdx().x, __clusterGridDimInClusters().x);
    return rounds * (peers_ != nullptr ? peers_->tiles_per_round : 1) * params_.shards *
           params_.stages_per_shard;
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

 private:
  // An iterator's index has room for this many tiles at each place of the tiling.
  SAMEBITS_DEVICE unsigned steps() const { return peers_ != nullptr ? kMaxWorldSize : 1; }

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

  const WgmmaParams& params_;
  const PeerParams* peers_ = nullptr;
  int width_;
};

// The stages that one producer warp fills: every few of its block's.
class Turn {
 public:
  Tile tile;
  int shard = 0;
  int stage = 0;

  SAMEBITS_DEVICE Turn(const WgmmaParams& params, const Schedule& schedule)
      : tile(*schedule.begin()), params_(&params), place_(schedule.begin()) {}

  SAMEBITS_DEVICE bool exists() const { return place_ != params_->tiling.count; }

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
  Schedule::Iterator place_;
};

}  // namespace samebits::gpu
