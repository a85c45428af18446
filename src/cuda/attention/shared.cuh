// A thread block's shared memory, and the rings through which its producers feed its consumers.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cuda/ptx>
#include <cute/arch/cluster_sm90.hpp>

#include "cuda/attention/work.cuh"
#include "cuda/gemm/wgmma_params.h"

namespace samebits::gpu::attention {

inline constexpr int kProducers = 3;

using FullBarrier = cutlass::arch::ClusterTransactionBarrier;

// Whole warps call these, with the number of the entry: how many have gone through before it.
template <int kSlots>
class Ring {
 public:
  SAMEBITS_DEVICE void initialize(int writing_warps, int reading_warps) {
    if (lane() >= kSlots) return;
    full_[lane()].init(writing_warps);
    empty_[lane()].init(reading_warps);
  }

  SAMEBITS_DEVICE static unsigned slot(unsigned entry) { return entry % kSlots; }
  SAMEBITS_DEVICE FullBarrier& full(unsigned entry) { return full_[slot(entry)]; }

  // A producer waits long, and spinning would take issue slots from the softmax.
  SAMEBITS_DEVICE void wait_until_empty(unsigned entry) {
    constexpr unsigned kLongNanoseconds = 1'000'000;
    auto* barrier = reinterpret_cast<std::uint64_t*>(&empty_[slot(entry)]);
    while (!cuda::ptx::mbarrier_try_wait_parity(barrier, lap(entry) ^ 1, kLongNanoseconds)) {
    }
  }
  SAMEBITS_DEVICE void publish(unsigned entry) {
    __syncwarp();
    if (cute::elect_one_sync()) full(entry).arrive();
  }

  SAMEBITS_DEVICE void wait_until_full(unsigned entry) { full(entry).wait(lap(entry)); }
  SAMEBITS_DEVICE void release(unsigned entry) {
    if (cute::elect_one_sync()) empty_[slot(entry)].arrive();
  }

 private:
  SAMEBITS_DEVICE static unsigned lap(unsigned entry) { return entry / kSlots % 2; }

  FullBarrier full_[kSlots];
  cutlass::arch::ClusterBarrier empty_[kSlots];
};

template <int kHeadSize>
struct alignas(1024) Tile {
  static constexpr int kPanels = kHeadSize / kPanelColumns;

  std::byte bytes[kPanels * kPanelBytes];

  // A row's chunks have 16 bytes each.
  SAMEBITS_DEVICE std::byte* chunk(unsigned row, unsigned index) {
    return bytes + index / 8 * kPanelBytes + row * kBlockRowBytes + (index % 8 ^ row % 8) * 16;
  }
};

// The infinities and NaNs that a producer has replaced by zeros in a tile of v.
template <int kHeadSize>
struct SetAside {
  bool any;
  std::uint8_t first_key[kHeadSize];  // in each column, or kTileKeys
};

struct Assignment {
  Work work;
  int seen[kBlockRows];  // comes with q, for the rows that there are
};

template <int kHeadSize>
struct Shared {
  static constexpr int kSlots = 256 / kHeadSize;
  // The consumers need not release these. Until they give up a work's q they may still read its
  // assignment and the two before it, and the scheduler gets no further than the next.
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
  Ring<kAssignments> work_ring;
  Assignment assignments[kAssignments];
  SetAside<kHeadSize> set_aside[kSlots];

  SAMEBITS_DEVICE Assignment& assignment(unsigned entry) {
    return assignments[work_ring.slot(entry)];
  }

  // The block's first warp calls this.
  SAMEBITS_DEVICE void initialize(int consumers) {
    for (auto& half : q_rings) half.initialize(1, kConsumerWarps);
    ring.initialize(2, consumers * kConsumerWarps);
    work_ring.initialize(1, kProducers);
    if (lane() < 2) landed[lane()].init(1);
    cutlass::arch::fence_view_async_shared();
  }
};

}  // namespace samebits::gpu::attention
