#pragma once

#include <compare>
#include <optional>

#include "core/gemm_problem.h"
#include "cuda/gemm/plan.h"
#include "cuda/gemm/wgmma_params.h"
#include "cuda/runtime.h"
#include "samebits/matmul.h"

namespace samebits::gpu {

// What a problem's types, strides and alignment allow the wgmma kernel.
struct WgmmaFit {
  std::optional<Major> major;  // how the weights lie, if the kernel can take the problem at all
  bool can_stage = false;      // TMA can write the output
  bool can_swap = false;
  Scaling scaling = Scaling::kAtEnd;

  friend auto operator<=>(const WgmmaFit&, const WgmmaFit&) = default;
};
WgmmaFit wgmma_fit(const Gpu& gpu, const GemmProblem& problem);
void launch_wgmma(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan, Stream stream);

// The square tiles of the kernels that take any strides.
inline constexpr int kSmallTile = 64;
inline constexpr int kLargeTile = 128;
SAMEBITS_HD constexpr std::int64_t square_tile_max_shards(int tile) {
  return tile == kLargeTile ? 8 : kMaxShards;
}
void launch_mma_sync(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan,
                     Stream stream);
void launch_strided_fp8(const Gpu& gpu, const GemmProblem& problem, Stream stream);
void launch_fma(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan, Stream stream);

}  // namespace samebits::gpu
