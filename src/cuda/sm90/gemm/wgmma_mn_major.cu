// One of several files that compile the kernel's widths side by side.
#include "cuda/sm90/gemm/plain_chain.cuh"
#include "cuda/sm90/gemm/wgmma_kernel.cuh"

namespace samebits::gpu {

template const void* wgmma_kernel<OperandFormat::kPlain, arith::BFloat16, Major::kMN>(int, bool);
template const void* wgmma_kernel<OperandFormat::kPlain, arith::Float16, Major::kMN>(int, bool);

}  // namespace samebits::gpu
