// The order of tiles in a GEMM that also sums over ranks; see PeerParams.
#pragma once

#include "cuda/fused/peer_params.h"
#include "cuda/sm90/gemm/schedule.cuh"

namespace samebits::gpu {

// Whose rows a rank takes at each step of a round: each starts with another's, and ends with its
// own.
SAMEBITS_DEVICE int owner_at(const PeerParams& params, int step) {
  const int owner = params.heap.rank + 1 + step;
  return owner < params.heap.world_size ? owner : owner - params.heap.world_size;
}

// Each tile of the dense schedule becomes a round.
class PeerSchedule : public DenseSchedule {
 public:
  class Iterator {
   public:
    SAMEBITS_DEVICE Iterator(const PeerSchedule& schedule, unsigned index)
        : schedule_(&schedule), index_(index) {}
    SAMEBITS_DEVICE Tile operator*() const {
      const PeerParams& peers = schedule_->peers_;
      Tile tile = schedule_->locate(index_ / kSteps);
      if (peers.tiles_per_round > 1) {
        const int start = owner_at(peers, index_ % kSteps) * peers.rows_per_rank;
        tile.row += peers.transposes ? 0 : start;
        tile.column += peers.transposes ? start : 0;
      }
      return tile;
    }
    SAMEBITS_DEVICE void operator++() {
      const unsigned step = index_ % kSteps;
      const bool goes_on = step + 1 < schedule_->peers_.tiles_per_round;
      index_ += goes_on ? 1 : __clusterGridDimInClusters().x * kSteps - step;
    }
    SAMEBITS_DEVICE bool operator!=(unsigned end) const { return index_ / kSteps < end; }
    SAMEBITS_DEVICE bool exists() const { return *this != schedule_->end(); }

   private:
    const PeerSchedule* schedule_;
    unsigned index_;
  };

  SAMEBITS_DEVICE PeerSchedule(const PeerParams& params, int width)
      : DenseSchedule(params, width), peers_(params) {}

  SAMEBITS_DEVICE Iterator begin() const { return {*this, __clusterIdx().x * kSteps}; }
  SAMEBITS_DEVICE unsigned size() const { return DenseSchedule::size() * peers_.tiles_per_round; }

 private:
  // An iterator's index has room for this many tiles in each round.
  static constexpr unsigned kSteps = kMaxWorldSize;

  const PeerParams& peers_;
};

}  // namespace samebits::gpu
