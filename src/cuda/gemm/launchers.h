#pragma once

#include <compare>
#include <optional>
#include <tuple>

#include "comm/fused_product.h"
#include "core/gemm_problem.h"
#include "cuda/gemm/peer_params.h"
#include "cuda/gemm/plan.h"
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

void launch_wgmma(const Gpu& gpu, const HeapHandle& heap, const Request& request,
                  const SummedProduct& product, const GemmPlan& plan, Stream stream);

// All that a choice of plan looks at.
inline auto plan_key(const Gpu& gpu, const GemmProblem& p) {
  return std::tuple(p.m, p.n, p.k, p.shards, p.batch.count, p.format, p.x.dtype, p.out.dtype,
                    gpu.index, wgmma_fit(gpu, p));
}

// What a plan with these rounds divides into tiles.
inline GemmProblem tiled_part(const SummedProduct& product, int tiles_per_round) {
  GemmProblem problem = product.gemm;
  if (tiles_per_round > 1) problem.m = product.rows_per_rank;
  return problem;
}

// Runs `prepare`, so that it writes the problem's x as the plan wants it.
void prepare_x(const Gpu& gpu, RowProblem prepare, const GemmProblem& problem, const GemmPlan& plan,
               Stream stream);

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
