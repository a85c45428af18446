// How a product that is summed over ranks runs. Every rank has to come to the same plan, so nothing
// here looks at what may differ between two Hopper GPUs.
#pragma once

#include <optional>
#include <vector>

#include "comm/fused_product.h"
#include "comm/heap_handle.h"
#include "cuda/sm90/gemm/plan.h"

namespace samebits::gpu {

struct PeerPlan {
  GemmPlan plan;
  double cycles;
};

// Every plan with which one kernel can run it.
std::vector<PeerPlan> peer_plans(const Gpu& gpu, const HeapHandle& heap,
                                 const SummedProduct& product);

// Empty if there is none, or if the stages would be faster.
std::optional<Fusion> fuse(const Gpu& gpu, const HeapHandle& heap, const SummedProduct& product);

// For tests and benchmarks: on this thread, `choose` picks among the plans. Null ends it.
using PeerPlanChooser = std::optional<GemmPlan> (*)(const std::vector<PeerPlan>& plans);
void override_peer_plans(PeerPlanChooser choose);

}  // namespace samebits::gpu
