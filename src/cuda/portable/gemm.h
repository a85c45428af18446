// The GEMM kernels for any GPU from compute capability 8.0, and for any strides.
#pragma once

#include "core/grouped_problem.h"
#include "core/training_step.h"
#include "cuda/common/runtime.h"
#include "samebits/matmul.h"

namespace samebits::gpu {

// Their tiles are squares, with one of these sides.
inline constexpr int kSmallTile = 64;
inline constexpr int kLargeTile = 128;
SAMEBITS_HD constexpr std::int64_t square_tile_max_shards(int tile) {
  return tile == kLargeTile ? 8 : kMaxShards;
}

void launch_mma_sync(const Gpu& gpu, const GemmProblem& problem, int tile, Stream stream);
void launch_fma(const Gpu& gpu, const GemmProblem& problem, int tile, Stream stream);
void launch_mma_sync(const Gpu& gpu, const GroupedProblem& problem, Stream stream);
void launch_fma(const Gpu& gpu, const GroupedProblem& problem, Stream stream);
void launch_mma_sync(const Gpu& gpu, const ProductTerms& problem, Stream stream);

}  // namespace samebits::gpu
