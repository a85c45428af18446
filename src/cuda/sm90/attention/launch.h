// The launcher of attention. It expects its GPU to be current.
#pragma once

#include "core/attention_problem.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu::attention {

void require_hopper(const Gpu& gpu);

std::int64_t workspace_bytes(const Gpu& gpu, const AttentionProblem& problem);
void run(const Gpu& gpu, const AttentionProblem& problem, std::byte* workspace, Stream stream);

}  // namespace samebits::gpu::attention
