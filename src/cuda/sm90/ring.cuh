// The barriers of a ring buffer in shared memory, which producer warps fill and consumer warps
// drain.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cuda/ptx>
#include <cute/arch/cluster_sm90.hpp>

#include "cuda/common/warp.cuh"

namespace samebits::gpu {

using FullBarrier = cutlass::arch::ClusterTransactionBarrier;

// As TMA takes it.
SAMEBITS_DEVICE std::uint64_t* address_of(FullBarrier& barrier) {
  return reinterpret_cast<std::uint64_t*>(&barrier);
}

// Has the barrier also wait for this thread's cp.async copies.
SAMEBITS_DEVICE void expect_async_copies(FullBarrier& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(cute::cast_smem_ptr_to_uint(&barrier))
      : "memory");
}

// The ring lies in shared memory, and each thread keeps its own position. Whole warps call the
// functions that wait, publish and release.
template <int kSlots>
class Ring {
 public:
  static_assert(kSlots <= 32, "a lane looks after each slot");

  // `at` below is the number of an entry: how many have gone through before it. A kernel that uses
  // fewer than kSlots slots counts for itself, and passes one of these.
  struct Position {
    int slot;
    int phase;  // flips with each lap
  };

  // One thread calls these for each slot, with the arrivals that make it full and empty.
  SAMEBITS_DEVICE void set_writers(int slot, int count) { full_[slot].init(count); }
  SAMEBITS_DEVICE void set_readers(int slot, int count) { empty_[slot].init(count); }
  // Or a warp calls this for all of them.
  SAMEBITS_DEVICE void initialize(int writers, int readers) {
    if (lane() >= kSlots) return;
    set_writers(lane(), writers);
    set_readers(lane(), readers);
  }

  SAMEBITS_DEVICE static unsigned slot(unsigned entry) { return entry % kSlots; }
  SAMEBITS_DEVICE static int slot(Position at) { return at.slot; }
  SAMEBITS_DEVICE FullBarrier& full(auto at) { return full_[slot(at)]; }

  SAMEBITS_DEVICE void wait_until_empty(auto at) { empty_[slot(at)].wait(phase(at) ^ 1); }
  // For a producer that waits long, where spinning would take issue slots from the consumers.
  SAMEBITS_DEVICE void sleep_until_empty(auto at) { sleep_on(&empty_[slot(at)], phase(at) ^ 1); }
  SAMEBITS_DEVICE void sleep_until_full(auto at) { sleep_on(&full(at), phase(at)); }
  SAMEBITS_DEVICE void publish(auto at) {
    __syncwarp();
    if (cute::elect_one_sync()) full(at).arrive();
  }

  SAMEBITS_DEVICE void wait_until_full(auto at) { full(at).wait(phase(at)); }
  SAMEBITS_DEVICE void release(auto at) {
    if (cute::elect_one_sync()) empty_[slot(at)].arrive();
  }
  // If it is `wanted`, each of the first `lanes` releases the slot in its own `block` of the
  // cluster. Those blocks have to wait_until_drained before they exit.
  SAMEBITS_DEVICE void release_in_cluster(int slot, unsigned block, int lanes, bool wanted) {
    empty_[slot].arrive(block, wanted && threadIdx.x % 32 < lanes);
  }

  // Waits until every release of the first `slots` has landed; see cluster.cuh. `past_end` is a
  // whole lap after the first position that was never filled.
  //
  // It is for the producer warp that filled the last slot. Only that one knows that no barrier is
  // still a whole lap behind.
  SAMEBITS_DEVICE void wait_until_drained(int slots, Position past_end) {
    const int slot = lane();
    if (slot < slots) empty_[slot].wait(slot < past_end.slot ? past_end.phase ^ 1 : past_end.phase);
  }

 private:
  SAMEBITS_DEVICE static void sleep_on(void* barrier, unsigned phase) {
    constexpr unsigned kLongNanoseconds = 1'000'000;
    auto* word = static_cast<std::uint64_t*>(barrier);
    while (!cuda::ptx::mbarrier_try_wait_parity(word, phase, kLongNanoseconds)) {
    }
  }

  SAMEBITS_DEVICE static unsigned phase(unsigned entry) { return entry / kSlots % 2; }
  SAMEBITS_DEVICE static int phase(Position at) { return at.phase; }

  FullBarrier full_[kSlots];
  cutlass::arch::ClusterBarrier empty_[kSlots];
};

}  // namespace samebits::gpu
