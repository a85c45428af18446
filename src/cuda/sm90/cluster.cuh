// How the blocks of a cluster start and finish together.
//
// There is one rule for leaving: a block exits only after it has waited for everything that its
// peers send it, because a store or an arrival at a block that has exited is a fault. For a ring's
// releases that wait is Ring::wait_until_drained, and for plain stores it is cluster_sync. A
// barrier without a fence will not do, since it can overtake both.
#pragma once

#include "arith/pairs.cuh"

namespace samebits::gpu {

// Returns once every block has started, and has initialized its barriers. It orders nothing else.
SAMEBITS_DEVICE void enter_cluster() {
  __cluster_barrier_arrive_relaxed();
  __cluster_barrier_wait();
}

// Every thread of the cluster calls this. Afterwards, all stores to this block's shared memory have
// landed.
SAMEBITS_DEVICE void cluster_sync() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

}  // namespace samebits::gpu
