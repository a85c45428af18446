// One of two files that compile the kernels side by side.
#include "cuda/sm90/grouped/kernel.cuh"

namespace samebits::gpu {

template const void* grouped_kernel<arith::Float16>(const TileTraits&, bool);

}  // namespace samebits::gpu
