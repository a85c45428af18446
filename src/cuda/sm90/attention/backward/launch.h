// Attention's backward pass on Hopper. `run` expects its GPU to be current.
#pragma once

#include <cstddef>

#include "core/attention_problem.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu::attention::backward {

std::int64_t workspace_bytes(const Gpu& gpu, const AttentionProblem& problem);
void run(const Gpu& gpu, const AttentionGradientProblem& problem, std::byte* workspace,
         Stream stream);

}  // namespace samebits::gpu::attention::backward
