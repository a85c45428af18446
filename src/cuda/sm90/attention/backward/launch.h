// The main kernels of attention's backward pass on Hopper.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/sm90/attention/backward/params.h"

namespace samebits::gpu::attention::backward {

// A consumer that holds both matrices has no registers to spare for wider heads, or for a cap's
// derivative.
inline bool needs_teams(const AttentionProblem& p) {
  return p.head_size > kWidestHead || p.has_cap();
}

void launch_in_teams(const Gpu& gpu, const Work& work, Stream stream);
void launch(const Gpu& gpu, const Work& work, Stream stream);

}  // namespace samebits::gpu::attention::backward
