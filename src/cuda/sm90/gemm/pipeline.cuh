// The GEMM's stages of x and w, on their way through a Ring.
#pragma once

#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/gemm/wgmma_params.h"
#include "cuda/sm90/ring.cuh"

namespace samebits::gpu {

// Each thread that uses the ring has a Pipeline of its own, which knows where that thread is.
class Pipeline {
 public:
  SAMEBITS_DEVICE Pipeline(std::byte* shared, const WgmmaParams& params)
      : ring_(reinterpret_cast<StageRing*>(shared + params.shared.barrier_offset)),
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
      ring_->set_writers(threadIdx.x, 1);
      ring_->set_readers(threadIdx.x, consumers * kConsumerWarps * sharers_);
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    if (sharers_ == 1 && !is_split_) return;
    enter_cluster();
  }

  // Keeps the block alive until its peers have released every stage. It is for the producer warp
  // that filled the last one, and has since gone `ahead` past the end.
  SAMEBITS_DEVICE void leave_cluster(int ahead) {
    skip(stages_ - ahead);  // to the end, and a lap on
    ring_->wait_until_drained(stages_, position());
  }

  // For a producer warp: waits for the stage to be empty, and has one of its threads call
  // load(the stage's offset, its barrier). If it `has_copies` by cp.async, the stage waits for
  // those too.
  template <class Load>
  SAMEBITS_DEVICE void fill(Load load, bool has_copies) const {
    ring_->wait_until_empty(position());
    if (has_copies) {
      expect_async_copies(full());
      __syncwarp();
    }
    if (cute::elect_one_sync()) {
      full().arrive_and_expect_tx(loaded_bytes_);
      load(offset_, address_of(full()));
    }
  }

  // The same, but the whole warp then calls write(the offset) before the stage can be full.
  template <class Load, class Write>
  SAMEBITS_DEVICE void fill_and_write(Load load, Write write) const {
    auto* barrier = address_of(full());
    ring_->wait_until_empty(position());
    if (cute::elect_one_sync()) {
      full().expect_transaction(loaded_bytes_);
      load(offset_, barrier);
    }
    write(offset_);
    if (cute::elect_one_sync()) full().arrive();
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
    ring_->wait_until_full(position());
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
    ring_->release_in_cluster(previous_, sharer_, sharers_, wanted);
  }

 private:
  using StageRing = Ring<kMaxStages>;
  static_assert(sizeof(StageRing) == kBarrierBytes);

  SAMEBITS_DEVICE StageRing::Position position() const { return {stage_, phase_}; }
  SAMEBITS_DEVICE FullBarrier& full() const { return ring_->full(position()); }

  StageRing* ring_;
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
