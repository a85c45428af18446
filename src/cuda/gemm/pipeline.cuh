// The ring of stages in shared memory that the producer fills and the consumers drain.
#pragma once

#include <cutlass/arch/barrier.h>

#include "arith/pairs.cuh"
#include "cuda/gemm/wgmma_params.h"

namespace samebits::gpu {

// Each thread that uses the ring has a Pipeline of its own, which knows where that thread is.
class Pipeline {
 public:
  SAMEBITS_DEVICE Pipeline(std::byte* shared, const WgmmaParams& params)
      : shared_(shared),
        layout_(params.shared),
        cluster_(params.tiling.cluster_m * params.tiling.cluster_n) {}

  // Called by the whole block. A stage is empty again when every consumer warp of the cluster has
  // read it, since a producer's multicast overwrites it in other blocks too.
  SAMEBITS_DEVICE void initialize(int consumers) const {
    if (threadIdx.x < layout_.stages) {
      full(threadIdx.x).init(1);
      empty(threadIdx.x).init(consumers * (kConsumerRows / kWarpRows) * cluster_);
      cutlass::arch::fence_barrier_init();
      cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    if (cluster_ > 1) {
      __cluster_barrier_arrive_relaxed();
      __cluster_barrier_wait();
    }
  }

  // Called by the whole block. Its barriers must outlive the last arrival from the cluster.
  SAMEBITS_DEVICE void finish() const {
    if (cluster_ > 1) {
      __cluster_barrier_arrive_relaxed();
      __cluster_barrier_wait();
    }
  }

  // For the producer: waits for a stage to be empty, and has load(memory, barrier) fill it.
  template <class Load>
  SAMEBITS_DEVICE void fill(Load load) {
    empty(stage_).wait(phase_ ^ 1);
    full(stage_).arrive_and_expect_tx(layout_.stage_bytes);
    load(memory(), reinterpret_cast<std::uint64_t*>(&full(stage_)));
    advance();
  }

  // For a consumer: waits for the next stage to be full.
  SAMEBITS_DEVICE const std::byte* acquire() {
    full(stage_).wait(phase_);
    const std::byte* stage = memory();
    advance();
    return stage;
  }

  // For a consumer: gives back the stage that it acquired `age` stages before the latest.
  SAMEBITS_DEVICE void release(int age) const {
    const int stage = stage_ - 1 - age;
    const unsigned lane = threadIdx.x % 32;
    empty(stage < 0 ? stage + layout_.stages : stage).arrive(lane, lane < cluster_);
  }

 private:
  using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
  using EmptyBarrier = cutlass::arch::ClusterBarrier;

  SAMEBITS_DEVICE FullBarrier& full(int stage) const {
    return reinterpret_cast<FullBarrier*>(shared_ + layout_.barrier_offset)[stage];
  }
  SAMEBITS_DEVICE EmptyBarrier& empty(int stage) const {
    return reinterpret_cast<EmptyBarrier*>(shared_ + layout_.barrier_offset)[kMaxStages + stage];
  }
  SAMEBITS_DEVICE std::byte* memory() const { return shared_ + stage_ * layout_.stage_bytes; }

  SAMEBITS_DEVICE void advance() {
    if (++stage_ == layout_.stages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  std::byte* shared_;
  const SharedLayout& layout_;
  int cluster_;
  int stage_ = 0;
  int phase_ = 0;
};

}  // namespace samebits::gpu
