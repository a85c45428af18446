// One of several files that compile the kernel's widths side by side.
#include "cuda/gemm/fp8_chain.cuh"
#include "cuda/gemm/wgmma_kernel.cuh"

namespace samebits::gpu {

template const void* wgmma_kernel<Feed::kFp8, arith::Float16>(int, bool);

}  // namespace samebits::gpu
