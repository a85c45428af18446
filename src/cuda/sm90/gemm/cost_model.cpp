#include "cuda/sm90/gemm/cost_model.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "cuda/portable/gemm.h"
#include "cuda/sm90/gemm/fitted_costs.h"

namespace samebits::gpu {
namespace {

constexpr double kKeptInL2 = 36e6;  // bytes

// For weights stored as [K, N].
constexpr double kPerNMajorBox = 16;
constexpr double kNarrowBoxLoss = 0.18;

// For FP8 tiles of several panels, with few rows. Timed alone they lose nothing, but among a
// decoder layer's other kernels they lose microseconds.
constexpr double kSeveralPanels = 4000;

constexpr double kWidestChunk = 64;  // columns
// A swapped tile is stored in boxes of a warp's rows, whatever its chunks.
constexpr double kSwappedNarrowness = kWidestChunk / kWarpRows;

// Like the greatest, but two limits that are close get in each other's way.
double slowest(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

// `p` is the problem as it runs.
double step_cycles(const Gpu& gpu, const GemmProblem& p, const GemmPlan& plan, const Costs& costs) {
  const TileTraits tile = tile_traits(p, plan);
  const double conversion =
      plan.consumers == 1
          ? costs.one_consumer_step + costs.one_consumer_step_per_column * plan.width
          : costs.two_consumer_step + costs.two_consumer_step_per_column * plan.width;
  const Tiling tiling = tiling_of(p, plan);
  const double x_rows = 1.0 * shared_layout(p, plan).x_rows * tile.x_row_bytes() / kBlockRowBytes;
  const double own_x = x_rows / plan.cluster_n;
  const double w_rows = (tile.format == OperandFormat::kMxfp8Columns ? 0.5 : 1.0) * plan.width;
  const double own_w = w_rows / plan.cluster_m;
  const double scatter = 1 - 1.0 / (plan.swapped ? tiling.across : tiling.down);
  const double from_l2 =
      (plan.swapped ? own_x : own_w) * costs.step_per_weight_row +
      (plan.swapped ? own_w : own_x) *
          (costs.step_per_activation_row + scatter * costs.step_per_scattered_activation_row) +
      (x_rows + w_rows) * costs.step_per_arriving_row;
  // The last wave may have fewer blocks, so this is their mean.
  const double blocks =
      1.0 * tiling.count * plan.cluster_size() / ceil_div(tiling.count, plan.clusters);
  const double streamed = plan.streams_weights ? (plan.swapped ? own_x : own_w) : 0;
  return slowest(
      {plan.consumers * plan.width / 2.0 * (1 + costs.throttling * blocks / gpu.multiprocessors),
       costs.step_per_shared_row *
           (plan.consumers * (kConsumerRows + plan.width) + x_rows + plan.width),
       conversion, from_l2 * blocks * gpu.tenants, streamed * costs.step_per_streamed_row,
       costs.load_latency / ((plan.stages - 1) * tile.depth() * kBlockSteps),
       plan.major != Major::kK ? kPerNMajorBox * plan.width / tile.chunk_columns() : 0});
}

}  // namespace

const Costs& costs_of(const GemmProblem& problem, const GemmPlan& plan) {
  const OperandFormat format = tile_traits(problem, plan).format;
  if (format == OperandFormat::kPlain) return kPlainCosts;
  if (format == OperandFormat::kMxfp8Rows) return kMxfp8RowsCosts;
  if (format == OperandFormat::kMxfp8Columns) return kMxfp8ColumnsCosts;
  // Only a product whose scales apply at the end is ever swapped, so a swap cannot change this.
  const Scaling scaling = scaling_of(problem);
  if (scaling == Scaling::kAtEnd) return kFp8AtEndCosts;
  return scaling == Scaling::kByPanel ? kFp8ByPanelCosts : kFp8ByColumnCosts;
}

double wgmma_cycles(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan,
                    const Costs& costs) {
  const GemmProblem p = plan.swapped ? with_operands_swapped(problem) : problem;
  const TileTraits tile = tile_traits(p, plan);
  const int shards = static_cast<int>(p.shards) / plan.split;
  const double steps =
      1.0 * kBlockSteps * tile.depth() * shards * static_cast<double>(stages_per_shard(p, tile));
  const double narrowness = kWidestChunk / tile.chunk_columns();
  const double per_tile = steps * step_cycles(gpu, p, plan, costs) + shards * costs.tile_per_shard +
                          (ceil_div(shards, 1 << tile.register_levels()) - 1) * plan.width *
                              costs.tile_per_parked_column +
                          plan.consumers * plan.width * costs.tile_per_stored_column *
                              (plan.swapped ? kSwappedNarrowness : narrowness);
  const int waves =
      ceil_div(tiling_of(p, plan).count, plan.clusters) * std::max(plan.tiles_per_round, 1);

  const double weight_bytes =
      static_cast<double>(size_of(problem.w.dtype) * problem.batch.count * problem.n * problem.k);
  // Each tile of a round reads its weights again, by when they may have left L2.
  const double all_weights = weight_bytes * gpu.tenants;
  const int reads = all_weights > kKeptInL2 ? std::max(plan.tiles_per_round, 1) : 1;
  const bool reads_short = plan.streams_weights && plan.consumers == 1 && tile.depth() == 1;
  const double loss = costs.memory_loss + (reads_short ? costs.short_read_loss : 0);
  const double from_memory = all_weights * reads / gpu.memory_bytes_per_second * kCyclesPerSecond *
                             (1 + loss) *
                             (plan.major != Major::kK ? 1 + kNarrowBoxLoss * (narrowness - 1) : 1);

  const double columns = 1.0 * plan.width * shared_layout(p, plan).x_rows / kConsumerRows;
  const bool is_crowded = 2 * plan.clusters * plan.cluster_size() > gpu.multiprocessors;
  const double ends = costs.last_tile_per_column * columns +
                      (plan.split > 1 ? costs.split + costs.split_per_column * columns : 0) +
                      (plan.cluster_size() > 1 ? costs.cluster_launch : 0) +
                      (is_crowded ? costs.crowded_launch : 0) + costs.launch;
  return slowest({waves * per_tile, from_memory}) + ends;
}

double estimate_cycles(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan) {
  if (plan.kernel == GemmPlan::Kernel::kWgmma) {
    const Costs& costs = costs_of(problem, plan);
    const bool has_panels = &costs == &kFp8ByPanelCosts && plan.width > panel_columns(plan.width);
    return wgmma_cycles(gpu, problem, plan, costs) +
           (has_panels && problem.m <= kWarpRows ? kSeveralPanels : 0);
  }
  // These only have to be told apart, and to lose to wgmma.
  constexpr double kBehindWgmma = 1e15;
  constexpr double kLargeTileCost = 2.5;  // in small tiles, for four times the work
  const std::int64_t tiles =
      problem.batch.count * ceil_div(problem.m, plan.width) * ceil_div(problem.n, plan.width);
  const auto waves = static_cast<double>(ceil_div(tiles, gpu.multiprocessors));
  return kBehindWgmma * waves * (plan.width == kLargeTile ? kLargeTileCost : 1);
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
