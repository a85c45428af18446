// How the blocks of a cluster tell one another their partial results.
//
// Each word is counted by a barrier in the block that it goes to. The cluster's own barrier would
// do too, but its fence waits for every store that the block has in flight.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "arith/pairs.cuh"

namespace samebits::gpu {

// Rounds take turns at two sets of words, and two barriers. No sender can be two rounds ahead of a
// reader, because each round needs a word from every warp of every block.
class ClusterExchange {
 public:
  // The whole block calls this, long before its first round.
  SAMEBITS_DEVICE static void open() {
#if __CUDA_ARCH__ >= 900
    if (is_first_thread()) {
      for (int i = 0; i < 2; ++i) cuda::ptx::mbarrier_init(barrier(i), 1);
      cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
    }
    __cluster_barrier_arrive_relaxed();
#endif
  }

  // Writes `word` to `place` in blocks `first`, `first + step` and so on of `blocks`, and waits
  // until this block has been sent `words`.
  SAMEBITS_DEVICE static void trade(int round, std::uint32_t word, std::uint32_t* place, int first,
                                    int step, int blocks, int words) {
#if __CUDA_ARCH__ >= 900
    namespace ptx = cuda::ptx;
    if (round == 0)
      __cluster_barrier_wait();  // until every block has started, and has its barriers
    std::uint64_t* own = barrier(round % 2);
    if (is_first_thread()) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, own,
                                     words * sizeof(word));
    }
#pragma unroll 1
    for (int block = first; block < blocks; block += step) {
      ptx::st_async(static_cast<std::uint32_t*>(__cluster_map_shared_rank(place, block)), word,
                    static_cast<std::uint64_t*>(__cluster_map_shared_rank(own, block)));
    }
    while (
        !ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, own, round / 2 % 2)) {
    }
#endif
  }

 private:
  SAMEBITS_DEVICE static bool is_first_thread() { return threadIdx.x == 0 && threadIdx.y == 0; }

  SAMEBITS_DEVICE static std::uint64_t* barrier(int index) {
    __shared__ std::uint64_t barriers[2];
    return barriers + index;
  }
};

}  // namespace samebits::gpu
