// One of several files that compile the kernel's widths side by side.
#include "cuda/gemm/plain_chain.cuh"
#include "cuda/gemm/wgmma_kernel.cuh"
#include "cuda/gemm/widening_chain.cuh"
#include "cuda/gemm/widening_loader.cuh"

namespace samebits::gpu {

template const void* wgmma_kernel<Feed::kMxfp8Rows, arith::BFloat16>(int, bool);
template const void* wgmma_kernel<Feed::kMxfp8Columns, arith::BFloat16>(int, bool);

}  // namespace samebits::gpu
