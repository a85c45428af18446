// Left alone, two consumers fall into step: their products interleave and end together, and the
// tensor cores idle while both add. These keep them apart.
#pragma once

#include <cutlass/arch/barrier.h>

#include "arith/pairs.cuh"
#include "cuda/sm90/gemm/wgmma_params.h"

namespace samebits::gpu {

// For chains that add after every stage: the consumers start their stages by turns.
class Alternation {
 public:
  SAMEBITS_DEVICE Alternation(int consumers, int warp)
      : is_needed_(consumers == 2), own_(warp / kConsumerWarps) {
    if (own_ == 1) pass();
  }
  Alternation(const Alternation&) = delete;
  Alternation& operator=(const Alternation&) = delete;
  SAMEBITS_DEVICE ~Alternation() {
    if (own_ == 0) wait();  // for the other's last pass
  }

  SAMEBITS_DEVICE void wait() const {
    if (is_needed_) cutlass::arch::NamedBarrier::sync(kThreads, own_);
  }
  SAMEBITS_DEVICE void pass() const {
    if (is_needed_) cutlass::arch::NamedBarrier::arrive(kThreads, 1 - own_);
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;

  bool is_needed_;
  std::uint32_t own_;
};

// For chains that add after every shard: near its end, the second consumer waits until the first is
// WgmmaParams::lead stages ahead. Each then has the tensor cores to itself while the other adds.
template <class Config>
class Stagger {
 public:
  SAMEBITS_DEVICE Stagger(const WgmmaParams& params, int warp)
      : meeting_(params.lead == 0 ? 0 : 1 + warp / kConsumerWarps * params.lead) {}

  // Before each stage, with the number that are `left` of the shard.
  SAMEBITS_DEVICE void keep(int left) const {
    if (kIsUsed && left == meeting_) {
      cutlass::arch::NamedBarrier::sync(2 * kWarpgroupThreads, kBarrier);
    }
  }

 private:
  // An epilogue that defers tiles has barriers of its own, at which a leader would wait for good.
  static constexpr bool kIsUsed = Config::kTraits.can_stagger() && !Config::kDefersTiles;
  static constexpr std::uint32_t kBarrier = 0;  // never in a kernel with an Alternation

  int meeting_;
};

}  // namespace samebits::gpu
