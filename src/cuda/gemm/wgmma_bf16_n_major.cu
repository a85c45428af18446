// One of four files that compile the kernel's widths side by side.
#include "cuda/gemm/wgmma_kernel.cuh"

namespace samebits::gpu {

template const void* wgmma_kernel<arith::BFloat16, Major::kN>(int, bool);

}  // namespace samebits::gpu
