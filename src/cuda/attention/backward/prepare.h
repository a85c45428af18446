// What attention's backward pass does before its main kernels, on any GPU.
#pragma once

#include <cstddef>

#include "cuda/attention/backward/work.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu::attention::backward {

inline constexpr std::string_view kOp = "attention_backward";

std::int64_t workspace_bytes(const AttentionProblem& problem);

// Puts the queries in their order, in the workspace.
Work prepare(const Gpu& gpu, const AttentionGradientProblem& problem, int held_rows,
             std::byte* workspace, Stream stream);

}  // namespace samebits::gpu::attention::backward
