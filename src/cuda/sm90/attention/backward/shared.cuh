// A thread block's shared memory in the backward pass, and the rings that hand it on.
#pragma once

#include "cuda/sm90/attention/backward/work_item.cuh"
#include "cuda/sm90/attention/tile_loads.cuh"

namespace samebits::gpu::attention::backward {

// A tile of queries or of keys is two matrices: q and the result's gradient, or k and v.
inline constexpr int kMatrices = 2;

// What the consumers need to know of a tile, beside its values.
struct alignas(16) TileNotes {
  // Of queries; see QueryRow.
  float offsets[kBlockRows];
  float means[kBlockRows];
  int seen[kBlockRows];
  // Of keys.
  int first_key;
  int first_spoiled;  // the first key whose infinities and NaNs were replaced by zeros
  // Of a tile that streams: whether some pair of its rows and the held ones is hidden.
  bool needs_mask;
};

// Where a held row's gradients go.
struct Destination {
  void* of[kMatrices];  // null for a row that has none
  int* turns;           // null unless its page is shared
  int turn;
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
  NonFiniteValues<kHeadSize> non_finite;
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
