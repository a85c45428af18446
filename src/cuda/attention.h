// Attention on a GPU, which has to be current.
#pragma once

#include <cstddef>

#include "core/attention_problem.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu::attention {

std::int64_t workspace_bytes(const Gpu& gpu, const AttentionProblem& problem);
void run(const Gpu& gpu, const AttentionProblem& problem, std::byte* workspace, Stream stream);

std::int64_t gradients_workspace_bytes(const AttentionProblem& problem);
void run(const Gpu& gpu, const AttentionGradientProblem& problem, std::byte* workspace,
         Stream stream);

}  // namespace samebits::gpu::attention
