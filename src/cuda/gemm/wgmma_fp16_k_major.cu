// One of four files that compile the kernel's widths side by side.
#include "cuda/gemm/wgmma_kernel.cuh"

namespace samebits::gpu {

template const void* wgmma_kernel<arith::Float16, Major::kK>(int, bool);

}  // namespace samebits::gpu
