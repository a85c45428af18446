// One of several files that compile the kernel's widths side by side.
#include "cuda/sm90/gemm/plain_chain.cuh"
#include "cuda/sm90/gemm/wgmma_kernel.cuh"
#include "cuda/sm90/gemm/widening_chain.cuh"
#include "cuda/sm90/gemm/widening_loader.cuh"

namespace samebits::gpu {

template const void* wgmma_kernel<OperandFormat::kMxfp8Rows, arith::BFloat16>(int, bool);
template const void* wgmma_kernel<OperandFormat::kMxfp8Columns, arith::BFloat16>(int, bool);

}  // namespace samebits::gpu
