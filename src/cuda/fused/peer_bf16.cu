// One of two files that compile the kernel with the epilogue that sums over ranks.
#include "cuda/fused/peer_kernel.cuh"

namespace samebits::gpu {

template const void* peer_kernel<OperandFormat::kPlain, arith::BFloat16>(int, bool);
template const void* peer_kernel<OperandFormat::kFp8, arith::BFloat16>(int, bool);
template const void* peer_kernel<OperandFormat::kMxfp8Rows, arith::BFloat16>(int, bool);
template const void* peer_kernel<OperandFormat::kMxfp8Columns, arith::BFloat16>(int, bool);

}  // namespace samebits::gpu
