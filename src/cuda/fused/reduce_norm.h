// The kernel that joins a reduce-scatter to a norm.
#pragma once

#include "cuda/collective/collective_kernels.h"

namespace samebits::gpu {

// It takes (HeapHandle, Collective, RowProblem), and a thread for each kUsualPacks packs of a row.
const void* reduce_norm_kernel(DType dtype, RowProblem::Sink sink, Scheme scheme);

}  // namespace samebits::gpu
