// One of two files that compile the kernel with the epilogue that sums over ranks.
#include "cuda/gemm/fp8_chain.cuh"
#include "cuda/gemm/peer_epilogue.cuh"
#include "cuda/gemm/plain_chain.cuh"
#include "cuda/gemm/widening_chain.cuh"
#include "cuda/gemm/widening_loader.cuh"

namespace samebits::gpu {

template const void* peer_kernel<Feed::kPlain, arith::BFloat16>(int, bool);
template const void* peer_kernel<Feed::kFp8, arith::BFloat16>(int, bool);
template const void* peer_kernel<Feed::kMxfp8Rows, arith::BFloat16>(int, bool);
template const void* peer_kernel<Feed::kMxfp8Columns, arith::BFloat16>(int, bool);

}  // namespace samebits::gpu
