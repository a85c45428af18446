#include "cuda/gemm/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "cuda/gemm/launchers.h"

namespace samebits::gpu {
namespace {

struct ClusterShape {
  int down;
  int across;
  int split = 1;
};
constexpr ClusterShape kClusterShapes[] = {{1, 1}, {2, 1},    {1, 2},   {1, 4},
                                           {4, 1}, {1, 1, 2}, {1, 1, 4}};

bool can_run(const Gpu& gpu, const GemmProblem& p, const GemmPlan& plan) {
  const int rows = plan.consumers * kConsumerRows;
  // A slice that is multicast has to be whole groups of eight rows.
  const bool slices = plan.major == Major::kN || plan.width % (8 * plan.cluster_m) == 0;
  const bool has_work = p.m > rows - kConsumerRows && p.m > rows * (plan.cluster_m - 1) &&
                        p.n > plan.width * (plan.cluster_n - 1);
  const TileTraits tile = tile_traits(p, plan);
  const int resident = gpu.resident_clusters[plan.cluster_size()];
  // Each block of a split takes a subtree, and a cluster has room for one tile's.
  const bool splits = plan.split == 1 || (tile.can_split() && p.shards >= plan.split &&
                                          std::has_single_bit<std::uint64_t>(p.shards) &&
                                          tiling_of(p, plan).count <= resident);
  return slices && has_work && splits && p.shards / plan.split <= tile.max_shards() && resident > 0;
}

// Fills in what follows from a plan's tile and cluster.
void complete(const Gpu& gpu, const GemmProblem& p, GemmPlan& plan) {
  const TileTraits tile = tile_traits(p, plan);
  const Tiling tiling = tiling_of(p, plan);
  plan.clusters = std::min(tiling.count, gpu.resident_clusters[plan.cluster_size()]);

  // The tiles in flight need the fewest bytes when they make a square.
  const int rows = plan.consumers * kConsumerRows * plan.cluster_m;
  const double side = std::sqrt(1.0 * plan.clusters * rows * plan.width * plan.cluster_n);
  const int bands = std::max(1, static_cast<int>(std::lround(tiling.down / (side / rows))));
  plan.band = ceil_div(tiling.down, bands);
  plan.streams_w = tiling.down == 1 && !plan.swapped;

  plan.stages = 1;
  const SharedLayout one = shared_layout(p, plan);
  const int overhead = one.barrier_offset + kBarrierBytes - one.stage_bytes;
  plan.stages = std::min(kMaxStages, (gpu.shared_memory - overhead) / one.stage_bytes);
  if (plan.swapped) return;  // w is then the activations, which are likely in L2 already
  plan.prefetched_stages = static_cast<int>(std::min<std::int64_t>(
      std::min(plan.stages / 2, 4), p.shards / plan.split * stages_per_shard(p, tile)));
}

void add_wgmma_plans(const Gpu& gpu, const GemmProblem& p, Major major, bool swapped,
                     bool can_stage, std::vector<GemmPlan>& plans) {
  const auto widths = p.out.dtype == DType::kFloat32 ? std::span<const int>(kFloatWidths)
                                                     : std::span<const int>(kWidths);
  for (const int width : widths) {
    for (int consumers = 1; consumers <= kMaxConsumers; ++consumers) {
      for (const auto [down, across, split] : kClusterShapes) {
        GemmPlan plan{
            GemmPlan::Kernel::kWgmma, width, swapped, major, consumers, down, across, split};
        plan.staged = can_stage && tile_traits(p, plan).can_stage_output();
        if (!can_run(gpu, p, plan) || (swapped && (!plan.staged || width > p.n))) continue;
        complete(gpu, p, plan);
        if (plan.stages >= kProducers) plans.push_back(plan);
      }
    }
  }
}

}  // namespace

GemmProblem with_operands_swapped(GemmProblem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.x, problem.w);
  std::swap(problem.out.row_stride, problem.out.column_stride);
  std::swap(problem.addend.row_stride, problem.addend.column_stride);
  for (auto& strides : std::span(problem.batch.strides, problem.batch.rank)) {
    std::swap(strides.of[GemmProblem::kX], strides.of[GemmProblem::kW]);
  }
  return problem;
}

TileTraits tile_traits(const GemmProblem& problem, const GemmPlan& plan) {
  return {plan.width, static_cast<int>(size_of(problem.out.dtype))};
}

std::int64_t stages_per_shard(const GemmProblem& problem, const TileTraits& tile) {
  return ceil_div(problem.shard_length(), std::int64_t{kBlockK} * tile.depth());
}

Tiling tiling_of(const GemmProblem& problem, const GemmPlan& plan) {
  const int down =
      ceil_div(static_cast<int>(problem.m), plan.consumers * kConsumerRows * plan.cluster_m);
  const int across = ceil_div(static_cast<int>(problem.n), plan.width * plan.cluster_n);
  return {.consumers = plan.consumers,
          .cluster_m = plan.cluster_m,
          .cluster_n = plan.cluster_n,
          .split = plan.split,
          .down = down,
          .across = across,
          .band = plan.band,
          .count = down * across * static_cast<int>(problem.batch.count),
          .last_row = std::max(static_cast<int>(problem.m) - plan.consumers * kConsumerRows, 0),
          .last_column = std::max(
              round_up(static_cast<int>(problem.n), plan.swapped ? 1 : 8) - plan.width, 0)};
}

int x_box_rows(const GemmProblem& problem, const GemmPlan& plan) {
  const int rows = std::min(static_cast<int>(problem.m), plan.consumers * kConsumerRows);
  return plan.cluster_n == 1 ? rows : round_up(ceil_div(rows, plan.cluster_n), 8);
}

SharedLayout shared_layout(const GemmProblem& problem, const GemmPlan& plan) {
  const TileTraits tile = tile_traits(problem, plan);
  const int rows = plan.consumers * kConsumerRows;
  SharedLayout layout{};
  layout.stages = plan.stages;
  layout.x_rows = round_up(round_up(x_box_rows(problem, plan), 8) * plan.cluster_n,
                           plan.staged ? kWarpRows : 8);
  layout.stage_bytes = tile.depth() * (layout.x_rows + plan.width) * kBlockRowBytes;
  layout.loaded_bytes =
      tile.depth() * (x_box_rows(problem, plan) * plan.cluster_n + plan.width) * kBlockRowBytes;
  layout.staging_offset = layout.stages * layout.stage_bytes;
  const bool has_earlier_tiles = tiling_of(problem, plan).count > plan.clusters;
  const int staging =
      plan.staged && has_earlier_tiles ? rows / kWarpRows * tile.staging_bytes_per_warp() : 0;
  // wgmma reads all of the tile's rows, and the last stage's must lie within shared memory too.
  const int overhang = (rows - layout.x_rows - tile.depth() * plan.width) * kBlockRowBytes;
  layout.inbox_offset = layout.staging_offset + staging;
  const int inboxes = plan.split > 1 ? rows * plan.width * tile.out_bytes : 0;
  layout.barrier_offset = layout.staging_offset + std::max(staging + inboxes, overhang);
  return layout;
}

std::vector<GemmPlan> candidate_plans(const Gpu& gpu, const GemmProblem& problem) {
  using Kernel = GemmPlan::Kernel;
  std::vector<GemmPlan> plans;
  for (const int tile : {kSmallTile, kLargeTile}) {
    const Kernel kernel = problem.x.dtype == DType::kFloat32 ? Kernel::kFma : Kernel::kMmaSync;
    if (problem.shards <= square_tile_max_shards(tile)) plans.push_back({kernel, tile});
  }
  const WgmmaFit fit = wgmma_fit(gpu, problem);
  if (fit.major) add_wgmma_plans(gpu, problem, *fit.major, false, fit.can_stage, plans);
  if (fit.can_swap)
    add_wgmma_plans(gpu, with_operands_swapped(problem), Major::kK, true, true, plans);
  return plans;
}

}  // namespace samebits::gpu
