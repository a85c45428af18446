// A thread block's shared memory in the backward pass, and the rings that hand it on.
#pragma once

#include "cuda/attention/backward/destinations.cuh"
#include "cuda/sm90/attention/backward/params.h"
#include "cuda/sm90/attention/tile_loads.cuh"

namespace samebits::gpu::attention::backward {

// What the consumers need to know of a tile, beside its values.
struct alignas(16) TileNotes {
  // Of queries; see QueryRow.
  float offsets[kBlockRows];
  float means[kBlockRows];
  KeySpan seen[kBlockRows];
  // Of keys.
  SpoiledKeys spoiled;
  int first_key;
  // Of a tile that streams: whether some pair of its rows and the held ones is hidden.
  bool needs_mask;
};

struct Assignment {
  TileNotes notes;
  Destination destinations[kBlockRows];
  int tiles;  // 0 once no work item is left
};

template <int kHeadSize>
struct Shared {
  static constexpr int kSlots = 256 / kHeadSize;
  // One is written while the consumers may still be storing the results of the two before it.
  static constexpr int kAssignments = 4;

  Tile<kHeadSize> held[kMatrices];
  Tile<kHeadSize> streamed[kSlots][kMatrices];
  TileNotes notes[kSlots];
  Assignment assignments[kAssignments];
  Ring<1> item_ring;
  Ring<1> held_ring;
  Ring<kSlots> ring;
  FullBarrier landed;  // for a tile of k that has yet to be cleaned
  WorkItem item;

  SAMEBITS_DEVICE Assignment& assignment(unsigned number) {
    return assignments[number % kAssignments];
  }

  // The block's first warp calls this.
  SAMEBITS_DEVICE void initialize() {
    item_ring.initialize(1, kMatrices + 1);
    held_ring.initialize(1, kConsumers * kConsumerWarps);
    ring.initialize(kMatrices, kConsumers * kConsumerWarps);
    if (lane() == 0) landed.init(1);
    cutlass::arch::fence_view_async_shared();
  }
};

}  // namespace samebits::gpu::attention::backward
