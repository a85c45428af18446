// A thread block's shared memory, and the rings through which its producers feed its consumers.
#pragma once

#include "cuda/sm90/attention/tile_loads.cuh"
#include "cuda/sm90/attention/work_item.cuh"

namespace samebits::gpu::attention {

inline constexpr int kProducers = 3;

struct Assignment {
  WorkItem item;
  int seen[kBlockRows];  // comes with q, for the rows that there are
};

template <int kHeadSize>
struct Shared {
  static constexpr int kSlots = 256 / kHeadSize;
  // The consumers need not release these. Until they give up a work item's q they may still read
  // its assignment and the two before it, and the scheduler gets no further than the next.
  static constexpr int kAssignments = 4;

  Tile<kHeadSize> q;
  // An entry of the ring has a tile of k, and the tile of v before it.
  Tile<kHeadSize> k[kSlots];
  Tile<kHeadSize> v[kSlots];
  // The merged segments, as they lie in each consumer warp's registers.
  float4 totals[kConsumers * kConsumerWarps][kHeadSize / 8][32];
  Ring<1> q_rings[kConsumers];
  Ring<kSlots> ring;
  FullBarrier landed[2];  // for a tile that its producer has yet to clean
  Ring<kAssignments> item_ring;
  Assignment assignments[kAssignments];
  NonFiniteValues<kHeadSize> non_finite[kSlots];

  SAMEBITS_DEVICE Assignment& assignment(unsigned entry) {
    return assignments[item_ring.slot(entry)];
  }

  // The block's first warp calls this.
  SAMEBITS_DEVICE void initialize(int consumers) {
    for (auto& half : q_rings) half.initialize(1, kConsumerWarps);
    ring.initialize(2, consumers * kConsumerWarps);
    item_ring.initialize(1, kProducers);
    if (lane() < 2) landed[lane()].init(1);
    cutlass::arch::fence_view_async_shared();
  }
};

}  // namespace samebits::gpu::attention
