// A thread block's shared memory, and the rings through which its producers feed its consumers.
#pragma once

#include "cuda/attention/work_item.cuh"
#include "cuda/sm90/attention/tile_loads.cuh"

namespace samebits::gpu::attention {

inline constexpr int kProducers = 3;

// See Epilogue.
inline constexpr int kSharedTotals = 8;

template <int kHeadSize>
struct Shared {
  static constexpr int kConsumers = consumers_for(kHeadSize);
  static constexpr int kBlockRows = block_rows_for(kHeadSize);
  static constexpr int kSlots = 256 / kHeadSize;
  // More would take work items that another thread block could start sooner.
  static constexpr int kAssignments = 2;

  Tile<kHeadSize, kBlockRows> q;
  Tile<kHeadSize> k[kSlots];
  Tile<kHeadSize> v[kSlots];
  float4 totals[kConsumers * kConsumerWarps][kSharedTotals][32];
  Ring<1> q_rings[kConsumers];
  Ring<kSlots> k_ring;
  Ring<kSlots> v_ring;
  FullBarrier landed[2];  // for a tile that its producer has yet to clean
  Ring<kAssignments> item_ring;
  Assignment<kBlockRows> assignments[kAssignments];  // whose `seen` comes with q
  SpoiledKeys spoiled[kSlots];                       // of v

  SAMEBITS_DEVICE Assignment<kBlockRows>& assignment(unsigned entry) {
    return assignments[item_ring.slot(entry)];
  }

  // The block's first warp calls this.
  SAMEBITS_DEVICE void initialize(int consumers) {
    for (auto& ring : q_rings) ring.initialize(1, kConsumerWarps);
    k_ring.initialize(1, consumers * kConsumerWarps);
    v_ring.initialize(1, consumers * kConsumerWarps);
    item_ring.initialize(1, kProducers + consumers * kConsumerWarps);
    if (lane() < 2) landed[lane()].init(1);
    cutlass::arch::fence_view_async_shared();
  }
};

}  // namespace samebits::gpu::attention
