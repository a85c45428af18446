// One of several files that compile the kernel's widths side by side.
#include "cuda/gemm/plain_chain.cuh"
#include "cuda/gemm/wgmma_kernel.cuh"

namespace samebits::gpu {

template const void* wgmma_kernel<Feed::kPlain, arith::BFloat16, Major::kN>(int, bool);

}  // namespace samebits::gpu
