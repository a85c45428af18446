// What the host and the kernel that sums a weight's gradient over sequences agree on.
#pragma once

#include "core/training_step.h"
#include "cuda/sm90/gemm/wgmma_params.h"

namespace samebits::gpu {

// A thread keeps a chain and a 64-bit total for each of its values, which leaves room for no more.
inline constexpr int kSequenceTileWidth = 128;

// The groups are the inner dimension of the batch, and the operands' maps are clipped.
struct SequenceParams : WgmmaParams {
  SequenceSpans spans;
  FixedSums sums;
};

const void* sequence_sums_kernel(DType half);

}  // namespace samebits::gpu
