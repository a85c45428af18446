// Which kernel runs a product, and in what tiles. A plan decides speed alone: all give one result.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/gemm_problem.h"
#include "cuda/common/runtime.h"
#include "cuda/sm90/gemm/wgmma_params.h"

namespace samebits::gpu {

struct GemmPlan {
  enum class Kernel : std::uint8_t { kWgmma, kMmaSync, kFma, kStridedFp8 };

  Kernel kernel = Kernel::kMmaSync;
  int width = 0;  // of a tile

  // The rest is for wgmma.
  bool swapped = false;  // then all that follows is of the swapped problem
  Major major = Major::kK;
  int consumers = 1;
  int cluster_m = 1;
  int cluster_n = 1;
  int split = 1;
  int clusters = 1;  // in the grid
  int stages = 2;
  int band = 1;
  int prefetched_stages = 0;
  int lead = 0;  // see Stagger
  bool staged = false;
  bool streams_weights = false;
  int tiles_per_round = 0;  // 0, unless a fused epilogue takes the tiles in rounds of this many
  bool is_grouped = false;  // see TileTraits

  int cluster_size() const { return cluster_m * cluster_n * split; }
};

// Every plan that can run the problem.
std::vector<GemmPlan> candidate_plans(const Gpu& gpu, const GemmProblem& problem);

// Fills in what follows from a wgmma plan's tile and cluster, for the problem as it runs, and says
// whether it fits in shared memory.
bool complete(const Gpu& gpu, const GemmProblem& problem, GemmPlan& plan);

// out^T = w @ x^T. A chain treats its operands alike, so the bits are the same; but now M has the
// choice of widths, and N the rows in multiples of 64.
GemmProblem with_operands_swapped(GemmProblem problem);

// What follows from a wgmma plan, for the problem as it runs.
TileTraits tile_traits(const GemmProblem& problem, const GemmPlan& plan);
Tiling tiling_of(const GemmProblem& problem, const GemmPlan& plan);
Scaling scaling_of(const GemmProblem& problem);
// The rows that one block loads. Those of w are for weights stored as [N, K].
int x_box_rows(const GemmProblem& problem, const GemmPlan& plan);
int w_box_rows(const GemmProblem& problem, const GemmPlan& plan);
SharedLayout shared_layout(const GemmProblem& problem, const GemmPlan& plan);
int shared_bytes(const SharedLayout& layout, const GemmPlan& plan);
std::int64_t stages_per_shard(const GemmProblem& problem, const TileTraits& tile);

}  // namespace samebits::gpu
