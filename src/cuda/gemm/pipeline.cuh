// The ring of stages in shared memory that the producer fills and the consumers drain.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "arith/pairs.cuh"
#include "cuda/gemm/wgmma_params.h"

namespace samebits::gpu {

// Each thread that uses the ring has a Pipeline of its own, which knows where that thread is.
class Pipeline {
 public:
  SAMEBITS_DEVICE Pipeline(std::byte* shared, const WgmmaParams& params)
      : barriers_(shared + params.shared.barrier_offset),
        stages_(params.shared.stages),
        stage_bytes_(params.shared.stage_bytes),
        loaded_bytes_(params.shared.loaded_bytes),
        sharers_(params.tiling.cluster_m * params.tiling.cluster_n),
        is_split_(params.tiling.split > 1),
        sharer_(is_split_ ? __clusterRelativeBlockRank() : threadIdx.x % 32) {}

  // Called by the whole block. A stage is empty again when every consumer warp of the cluster has
  // read it, since a producer's multicast overwrites it in other blocks too.
  SAMEBITS_DEVICE void initialize(int consumers) const {
    if (threadIdx.x < stages_) {
      full(threadIdx.x).init(1);
      empty(threadIdx.x).init(consumers * kConsumerWarps * sharers_);
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    if (sharers_ == 1 && !is_split_) return;
    __cluster_barrier_arrive_relaxed();
    __cluster_barrier_wait();
  }

  // Keeps the block alive until every release of its stages has landed, since an arrival at a block
  // that has exited is a fault. A cluster barrier without a fence can overtake those arrivals.
  //
  // It is for the producer warp that filled the last stage, and has since gone `ahead` past the
  // end. Only that one knows that no barrier is still a whole lap behind.
  SAMEBITS_DEVICE void wait_until_drained(int ahead) {
    static_assert(kMaxStages <= 32, "a lane waits for each stage");
    skip(stages_ - ahead);  // to the end, and a lap on
    const int stage = threadIdx.x % 32;
    if (stage < stages_) empty(stage).wait(stage < stage_ ? phase_ ^ 1 : phase_);
  }

  // For a producer warp: waits for the stage to be empty, and has one of its threads call
  // load(the stage's offset, its barrier). If it `has_copies` by cp.async, the stage waits for
  // those too.
  template <class Load>
  SAMEBITS_DEVICE void fill(Load load, bool has_copies) const {
    empty(stage_).wait(phase_ ^ 1);
    if (has_copies) {
      asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(
                       cute::cast_smem_ptr_to_uint(&full(stage_)))
                   : "memory");
      __syncwarp();
    }
    if (cute::elect_one_sync()) {
      full(stage_).arrive_and_expect_tx(loaded_bytes_);
      load(offset_, reinterpret_cast<std::uint64_t*>(&full(stage_)));
    }
  }

  // The same, but the whole warp then calls write(the offset) before the stage can be full.
  template <class Load, class Write>
  SAMEBITS_DEVICE void fill_and_write(Load load, Write write) const {
    auto* barrier = reinterpret_cast<std::uint64_t*>(&full(stage_));
    empty(stage_).wait(phase_ ^ 1);
    if (cute::elect_one_sync()) {
      full(stage_).expect_transaction(loaded_bytes_);
      load(offset_, barrier);
    }
    write(offset_);
    if (cute::elect_one_sync()) full(stage_).arrive();
  }

  // For a producer, by at most a lap.
  SAMEBITS_DEVICE void skip(int stages) {
    stage_ += stages;
    if (stage_ >= stages_) {
      stage_ -= stages_;
      phase_ ^= 1;
    }
    offset_ = stage_ * stage_bytes_;
  }

  // For a consumer: waits for the stage to be full, and returns its offset.
  SAMEBITS_DEVICE int acquire() const {
    full(stage_).wait(phase_);
    return offset_;
  }

  SAMEBITS_DEVICE void advance() {
    previous_ = stage_++;
    offset_ += stage_bytes_;
    if (stage_ == stages_) {
      stage_ = offset_ = 0;
      phase_ ^= 1;
    }
  }

  // For a consumer: gives back the stage that it last advanced from.
  SAMEBITS_DEVICE void release_previous(bool wanted = true) const {
    empty(previous_).arrive(sharer_, wanted && threadIdx.x % 32 < sharers_);
  }

 private:
  using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
  using EmptyBarrier = cutlass::arch::ClusterBarrier;

  SAMEBITS_DEVICE FullBarrier& full(int stage) const {
    return reinterpret_cast<FullBarrier*>(barriers_)[stage];
  }
  SAMEBITS_DEVICE EmptyBarrier& empty(int stage) const {
    return reinterpret_cast<EmptyBarrier*>(barriers_)[kMaxStages + stage];
  }

  std::byte* barriers_;
  int stages_;
  int stage_bytes_;
  int loaded_bytes_;
  int sharers_;  // the blocks that multicast to one another
  bool is_split_;
  unsigned sharer_;  // the one that this lane tells
  int stage_ = 0;
  int previous_ = 0;
  int offset_ = 0;
  int phase_ = 0;
};

}  // namespace samebits::gpu
