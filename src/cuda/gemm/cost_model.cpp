// How long a plan takes, from its waves and its bytes. The constants are in cycles of a Hopper
// multiprocessor, fitted to timings of every plan on an H100 and an H200.
#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "cuda/gemm/launchers.h"

namespace samebits::gpu {
namespace {

constexpr double kCyclesPerSecond = 1.755e9;

// Limits on a step of 16 along K.
constexpr double kPerSharedRow = 0.146;       // 32 bytes into shared memory, or out of it
constexpr double kPerWeightRow = 0.0061;      // 32 bytes from L2, counted over all blocks
constexpr double kPerActivationRow = 0.0019;  // less, since many blocks want the same ones at once
constexpr double kPerScatteredActivationRow = 0.0023;  // on top, the less that they do
constexpr double kLoadLatency = 1060;                  // which the ring has to cover
constexpr double kPerNMajorBox = 16;

// For each tile.
constexpr double kPerShard = 375;
constexpr double kPerParkedColumn = 11.3;
constexpr double kPerStoredColumn = 1.9;  // more as the pieces that are stored get narrower

// For the whole product.
constexpr double kNarrowBoxLoss = 0.18;
constexpr double kPerLastChunk = 294;
constexpr double kPerLastColumn = 6.9;
constexpr double kCluster = 1830;

// Like the greatest, but two limits that are close get in each other's way.
double slowest(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

// `p` is the problem as it runs.
double step_cycles(const GemmProblem& p, const GemmPlan& plan) {
  const TileTraits tile = tile_traits(p, plan);
  const Tiling tiling = tiling_of(p, plan);
  const double x_rows = 1.0 * shared_layout(p, plan).x_rows * tile.x_row_bytes() / kBlockRowBytes;
  const double own_x = x_rows / plan.cluster_n;
  const double own_w = 1.0 * plan.width / plan.cluster_m;
  const double scatter = 1 - 1.0 / (plan.swapped ? tiling.across : tiling.down);
  const double from_l2 =
      (plan.swapped ? own_x : own_w) * kPerWeightRow +
      (plan.swapped ? own_w : own_x) * (kPerActivationRow + scatter * kPerScatteredActivationRow);
  return slowest(
      {plan.consumers * plan.width / 2.0,
       kPerSharedRow * (plan.consumers * (kConsumerRows + plan.width) + x_rows + plan.width),
       from_l2 * plan.clusters * plan.cluster_size(),
       kLoadLatency / ((plan.stages - 1) * tile.depth() * 4),
       plan.major == Major::kN ? kPerNMajorBox * plan.width / tile.chunk_columns() : 0});
}

double wgmma_cycles(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan) {
  const GemmProblem p = plan.swapped ? with_operands_swapped(problem) : problem;
  const TileTraits tile = tile_traits(p, plan);
  const int shards = static_cast<int>(p.shards) / plan.split;
  const double steps = 4.0 * tile.depth() * shards * static_cast<double>(stages_per_shard(p, tile));
  const double narrowness = 64.0 / tile.chunk_columns();
  const double per_tile =
      steps * step_cycles(p, plan) + shards * kPerShard +
      (ceil_div(shards, 1 << tile.register_levels()) - 1) * plan.width * kPerParkedColumn +
      plan.consumers * plan.width * kPerStoredColumn * (plan.swapped ? 4 : narrowness);
  const int waves = ceil_div(tiling_of(p, plan).count, plan.clusters);

  const double weight_bytes =
      static_cast<double>(size_of(problem.w.dtype) * problem.batch.count * problem.n * problem.k);
  const double from_memory = weight_bytes / gpu.memory_bytes_per_second * kCyclesPerSecond *
                             (plan.major == Major::kN ? 1 + kNarrowBoxLoss * (narrowness - 1) : 1);

  const double ends = kPerLastChunk * plan.width / tile.chunk_columns() +
                      kPerLastColumn * plan.width * shared_layout(p, plan).x_rows / kConsumerRows +
                      (plan.cluster_size() > 1 ? kCluster : 0);
  return slowest({waves * per_tile, from_memory}) + ends;
}

}  // namespace

double estimate_cycles(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan) {
  if (plan.kernel == GemmPlan::Kernel::kWgmma) return wgmma_cycles(gpu, problem, plan);
  // These only have to be told apart, and to lose to wgmma. A large tile is four small ones' work.
  constexpr double kBehindWgmma = 1e15;
  const std::int64_t tiles =
      problem.batch.count * ceil_div(problem.m, plan.width) * ceil_div(problem.n, plan.width);
  const auto waves = static_cast<double>(ceil_div(tiles, gpu.multiprocessors));
  return kBehindWgmma * waves * (plan.width == kLargeTile ? 2.5 : 1);
}

GemmPlan choose_plan(const Gpu& gpu, const GemmProblem& problem) {
  GemmPlan best;
  double least = INFINITY;
  for (const GemmPlan& plan : candidate_plans(gpu, problem)) {
    if (const double cycles = estimate_cycles(gpu, problem, plan); cycles < least) {
      least = cycles;
      best = plan;
    }
  }
  return best;
}

}  // namespace samebits::gpu
