// Picks the kernel for a grouped product, and runs it on the GPU that is current.
#pragma once

#include <functional>

#include "core/training_step.h"
#include "cuda/sm90/grouped/plan.h"

namespace samebits::gpu {

GroupedFusions fusions(const Gpu& gpu, const GroupedProblem& problem);
void grouped_gemm(const Gpu& gpu, const GroupedProblem& problem, Stream stream);

// For tests and benchmarks: until it is given none, this picks the plan of each of this thread's
// grouped products that wgmma can take.
using GroupedPlanPicker = std::function<GroupedPlan(const std::vector<GroupedPlan>&)>;
void override_grouped_plans(GroupedPlanPicker pick);

namespace training {

void run(const Gpu& gpu, const ProductTerms& problem, Stream stream);

}  // namespace training
}  // namespace samebits::gpu
