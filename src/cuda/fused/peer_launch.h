// The host's side of the GEMM that also sums over ranks.
#pragma once

#include "comm/fused_product.h"
#include "comm/heap_handle.h"
#include "cuda/sm90/gemm/plan.h"

namespace samebits::gpu {

// What a plan with these rounds divides into tiles.
inline GemmProblem tiled_part(const SummedProduct& product, int tiles_per_round) {
  GemmProblem problem = product.gemm;
  if (tiles_per_round > 1) problem.m = product.rows_per_rank;
  return problem;
}

void launch_peer_gemm(const Gpu& gpu, const HeapHandle& heap, const Request& request,
                      const SummedProduct& product, const GemmPlan& plan, Stream stream);

}  // namespace samebits::gpu
