// The host's side of the grouped wgmma kernel.
#pragma once

#include "core/training_step.h"
#include "cuda/sm90/grouped/plan.h"

namespace samebits::gpu {

// How the operands lie, if the kernel can take the problem at all.
std::optional<Major> grouped_major(const Gpu& gpu, const GroupedProblem& problem);

// Whether the kernel can also read x's rows by their tokens.
bool can_gather(const GroupedProblem& problem);

void launch_wgmma(const Gpu& gpu, const GroupedProblem& problem, const GroupedPlan& plan,
                  Stream stream);

bool fits_wgmma(const Gpu& gpu, const ProductTerms& problem);
void launch_wgmma(const Gpu& gpu, const ProductTerms& problem, Stream stream);

}  // namespace samebits::gpu
