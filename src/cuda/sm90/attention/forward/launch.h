#pragma once

#include "core/attention_problem.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu::attention::forward {

std::int64_t workspace_bytes(const Gpu& gpu, const AttentionProblem& problem);
void run(const Gpu& gpu, const AttentionProblem& problem, std::byte* workspace, Stream stream);

}  // namespace samebits::gpu::attention::forward
