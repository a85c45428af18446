// One of several files that compile the kernel's widths side by side.
#include "cuda/sm90/gemm/fp8_chain.cuh"
#include "cuda/sm90/gemm/wgmma_kernel.cuh"

namespace samebits::gpu {

template const void* wgmma_kernel<OperandFormat::kFp8, arith::Float16>(int, bool);

}  // namespace samebits::gpu
