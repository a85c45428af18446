// Attention by mma.sync, for any GPU from compute capability 8.0. Where the tensor cores add as
// Hopper's do, it has the bits of Hopper's kernels.
#pragma once

#include "cuda/attention/backward/work.h"
#include "cuda/common/runtime.h"

namespace samebits::gpu::attention::portable {

// The most that a block may have on compute capability 8.6, 8.9 and 12.0.
inline constexpr int kSharedMemory = 99 << 10;

// How many rows a thread block takes at a time, in the forward pass.
int block_rows(const AttentionProblem& problem);

void launch(const Gpu& gpu, const Work& work, Stream stream);
void launch(const Gpu& gpu, const backward::Work& work, Stream stream);

}  // namespace samebits::gpu::attention::portable
