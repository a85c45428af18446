#include "cuda/sm90/gemm/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "cuda/portable/gemm.h"
#include "cuda/sm90/gemm/launch.h"

namespace samebits::gpu {
namespace {

struct ClusterShape {
  int down;
  int across;
  int split = 1;
};
constexpr ClusterShape kClusterShapes[] = {{1, 1}, {2, 1},    {1, 2},   {1, 4},
                                           {4, 1}, {1, 1, 2}, {1, 1, 4}};

OperandFormat operand_format_of(const GemmProblem& problem, bool swapped) {
  if (problem.format == Format::kMxfp8)
    return swapped ? OperandFormat::kMxfp8Rows : OperandFormat::kMxfp8Columns;
  return problem.format == Format::kFp8 ? OperandFormat::kFp8 : OperandFormat::kPlain;
}

bool can_run(const Gpu& gpu, const GemmProblem& p, const GemmPlan& plan) {
  const int rows = plan.consumers * kConsumerRows;
  // A slice that is multicast has to be whole groups of eight rows.
  const bool slices = plan.major != Major::kK || plan.width % (8 * plan.cluster_m) == 0;
  const bool has_work = p.m > rows - kConsumerRows && p.m > rows * (plan.cluster_m - 1) &&
                        p.n > plan.width * (plan.cluster_n - 1);
  const TileTraits tile = tile_traits(p, plan);
  if (tile.format == OperandFormat::kMxfp8Columns && plan.cluster_m > 1)
    return false;  // only TMA multicasts
  const int resident = gpu.resident_clusters[plan.cluster_size()];
  // Each block of a split takes a subtree, and a cluster has room for one tile's.
  const bool splits = plan.split == 1 || (tile.can_split() && p.shards >= plan.split &&
                                          std::has_single_bit<std::uint64_t>(p.shards) &&
                                          tiling_of(p, plan).count <= resident);
  // Larger clusters leave multiprocessors idle, which only a short product makes up for.
  const bool pays = plan.cluster_size() <= 2 || tiling_of(p, plan).count <= 2 * resident;
  return slices && has_work && splits && pays && p.shards / plan.split <= tile.max_shards() &&
         resident > 0;
}

// From `offset` on; see scale_ring.cuh. Returns where they end.
int lay_out_scales(const GemmProblem& p, const TileTraits& tile, int offset, SharedLayout& layout) {
  const int blocks = (layout.stages + kProducers + 1) * tile.depth();
  layout.scale_slots =
      round_up(ceil_div(blocks * tile.block_k(), 128) + kScalesAtOnce - 1, kScalesAtOnce);
  layout.row_scale_offset = offset;
  // An odd number of 16 bytes puts eight rows in different banks.
  layout.row_scale_bytes = (layout.scale_slots | kScalesAtOnce) * 4;
  layout.column_scale_offset = offset + round_up(layout.x_rows, kWarpRows) * layout.row_scale_bytes;
  if (tile.format == OperandFormat::kFp8) {
    layout.column_scale_bytes = column_words(tile.width, scaling_of(p)) * 4;
  }
  return layout.column_scale_offset + layout.scale_slots * layout.column_scale_bytes;
}

void add_wgmma_plans(const Gpu& gpu, const GemmProblem& p, Major major, bool swapped,
                     bool can_stage, std::vector<GemmPlan>& plans) {
  for (const int width : widths_of(operand_format_of(p, swapped), p.out.dtype == DType::kFloat32)) {
    if (!is_compiled(width, major)) continue;
    for (int consumers = 1; consumers <= kMaxConsumers; ++consumers) {
      for (const auto [down, across, split] : kClusterShapes) {
        GemmPlan plan{
            GemmPlan::Kernel::kWgmma, width, swapped, major, consumers, down, across, split};
        plan.staged = can_stage && tile_traits(p, plan).can_stage_output();
        const bool may_swap = p.format == Format::kMxfp8 || (plan.staged && width <= p.n);
        if (!can_run(gpu, p, plan) || (swapped && !may_swap)) continue;
        if (complete(gpu, p, plan)) plans.push_back(plan);
      }
    }
  }
}

}  // namespace

bool complete(const Gpu& gpu, const GemmProblem& p, GemmPlan& plan) {
  const TileTraits tile = tile_traits(p, plan);
  const Tiling tiling = tiling_of(p, plan);
  plan.clusters = std::min(tiling.count, gpu.resident_clusters[plan.cluster_size()]);

  // The tiles in flight need the fewest bytes when they make a square.
  const int rows = plan.consumers * kConsumerRows * plan.cluster_m;
  const double side = std::sqrt(1.0 * plan.clusters * rows * plan.width * plan.cluster_n);
  const int bands = std::max(1, static_cast<int>(std::lround(tiling.down / (side / rows))));
  plan.band = ceil_div(tiling.down, bands);
  plan.streams_weights =
      plan.tiles_per_round <= 1 && (plan.swapped ? tiling.across : tiling.down) == 1;

  for (plan.stages = kMaxStages; plan.stages > 1; --plan.stages) {
    if (shared_bytes(shared_layout(p, plan), plan) <= gpu.shared_memory) break;
  }
  // More would get in the way of the previous kernel's own loads.
  const int prefetched = plan.swapped || tile.format == OperandFormat::kFp8 ? 2 : 4;
  plan.prefetched_stages = static_cast<int>(std::min<std::int64_t>(
      std::min(plan.stages / 2, prefetched), p.shards / plan.split * stages_per_shard(p, tile)));
  if (tile.format == OperandFormat::kMxfp8Columns) plan.prefetched_stages = 0;  // its loader's job
  // A lead takes stages from the ring, which short shards or a short ring do not make up for.
  constexpr int kLead = 2;
  const bool pays = stages_per_shard(p, tile) >= (plan.stages > 2 * kLead ? 2 : 5) * kLead;
  plan.lead = tile.can_stagger() && plan.consumers == 2 && pays ? kLead : 0;
  return plan.stages >= tile.producers(plan.consumers);
}

GemmProblem with_operands_swapped(GemmProblem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.x, problem.w);
  std::swap(problem.x_scales, problem.w_scales);
  std::swap(problem.out.row_stride, problem.out.column_stride);
  std::swap(problem.addend.row_stride, problem.addend.column_stride);
  for (auto& strides : std::span(problem.batch.strides, problem.batch.rank)) {
    std::swap(strides.of[GemmProblem::kX], strides.of[GemmProblem::kW]);
  }
  return problem;
}

TileTraits tile_traits(const GemmProblem& problem, const GemmPlan& plan) {
  return {plan.width, static_cast<int>(size_of(problem.out.dtype)),
          operand_format_of(problem, plan.swapped), plan.major, plan.is_grouped};
}

std::int64_t stages_per_shard(const GemmProblem& problem, const TileTraits& tile) {
  return ceil_div(problem.shard_length(), std::int64_t{tile.block_k()} * tile.depth());
}

Scaling scaling_of(const GemmProblem& problem) {
  if (!problem.scales_each_chain) return Scaling::kAtEnd;
  const bool shared = problem.w_scales.row_stride == 0 || problem.w_scales.row_shift != 0;
  return shared ? Scaling::kByPanel : Scaling::kByColumn;
}

Tiling tiling_of(const GemmProblem& problem, const GemmPlan& plan) {
  const int down =
      ceil_div(static_cast<int>(problem.m), plan.consumers * kConsumerRows * plan.cluster_m);
  const int across = ceil_div(static_cast<int>(problem.n), plan.width * plan.cluster_n);
  const int column_unit = scaling_of(problem) == Scaling::kByPanel ? panel_columns(plan.width)
                          : plan.swapped                           ? 1
                                                                   : 8;
  return {
      .consumers = plan.consumers,
      .cluster_m = plan.cluster_m,
      .cluster_n = plan.cluster_n,
      .split = plan.split,
      .down = down,
      .across = across,
      .band = plan.band,
      .count = down * across * static_cast<int>(problem.batch.count),
      .last_row = std::max(static_cast<int>(problem.m) - plan.consumers * kConsumerRows, 0),
      .last_column = std::max(round_up(static_cast<int>(problem.n), column_unit) - plan.width, 0)};
}

int x_box_rows(const GemmProblem& problem, const GemmPlan& plan) {
  if (plan.major == Major::kMN) return plan.consumers * kConsumerRows / plan.cluster_n;
  const int rows = std::min(static_cast<int>(problem.m), plan.consumers * kConsumerRows);
  return plan.cluster_n == 1 ? rows : round_up(ceil_div(rows, plan.cluster_n), 8);
}

int w_box_rows(const GemmProblem& problem, const GemmPlan& plan) {
  const bool is_whole = plan.major != Major::kK || plan.cluster_m > 1;
  return is_whole ? plan.width / plan.cluster_m : std::min(plan.width, static_cast<int>(problem.n));
}

SharedLayout shared_layout(const GemmProblem& problem, const GemmPlan& plan) {
  const TileTraits tile = tile_traits(problem, plan);
  const int rows = plan.consumers * kConsumerRows;
  const auto stage_bytes = [&](int x_rows, int w_rows) {
    return tile.depth() * (x_rows * tile.x_row_bytes() + w_rows * kBlockRowBytes);
  };
  SharedLayout layout{};
  layout.stages = plan.stages;
  layout.x_rows = round_up(round_up(x_box_rows(problem, plan), 8) * plan.cluster_n,
                           plan.staged || tile.x_row_bytes() < kBlockRowBytes ? kWarpRows : 8);
  layout.stage_bytes = stage_bytes(layout.x_rows, plan.width);
  layout.loaded_bytes = stage_bytes(
      x_box_rows(problem, plan) * plan.cluster_n,
      tile.format == OperandFormat::kMxfp8Columns ? 0 : w_box_rows(problem, plan) * plan.cluster_m);
  layout.staging_offset = layout.stages * layout.stage_bytes;
  const bool parks =
      tile.parks_in_staging() && problem.shards / plan.split > 1 << tile.register_levels();
  const bool needs_staging =
      parks || (plan.staged && (!tile.stores_through_ring() || plan.tiles_per_round > 0 ||
                                tiling_of(problem, plan).count > plan.clusters));
  const int staging = needs_staging ? rows / kWarpRows * tile.staging_bytes_per_warp() : 0;
  layout.inbox_offset = layout.staging_offset + staging;
  const int end_of_inboxes =
      layout.inbox_offset + (plan.split > 1 ? rows * plan.width * tile.out_bytes : 0);
  const int end_of_scales =
      tile.has_scales() ? lay_out_scales(problem, tile, end_of_inboxes, layout) : end_of_inboxes;
  // wgmma reads all of the tile's rows, and the last stage's must lie within shared memory too.
  const int overhang = (rows - layout.x_rows) * tile.x_row_bytes() - stage_bytes(0, plan.width);
  layout.barrier_offset = std::max(end_of_scales, layout.staging_offset + overhang);
  return layout;
}

int shared_bytes(const SharedLayout& layout, const GemmPlan& plan) {
  return layout.barrier_offset + kBarrierBytes +
         (plan.tiles_per_round > 0 ? kEpilogueScratchBytes : 0);
}

std::vector<GemmPlan> candidate_plans(const Gpu& gpu, const GemmProblem& problem) {
  using Kernel = GemmPlan::Kernel;
  std::vector<GemmPlan> plans;
  if (problem.format == Format::kFp8) {
    plans.push_back({Kernel::kStridedFp8, kSmallTile});
  } else {
    const Kernel kernel = problem.x.dtype == DType::kFloat32 ? Kernel::kFma : Kernel::kMmaSync;
    plans.push_back({kernel, kSmallTile});
    if (problem.format == Format::kPlain && problem.shards <= square_tile_max_shards(kLargeTile)) {
      plans.push_back({kernel, kLargeTile});
    }
  }
  const WgmmaFit fit = wgmma_fit(gpu, problem);
  if (fit.major) add_wgmma_plans(gpu, problem, *fit.major, false, fit.can_stage, plans);
  if (fit.can_swap)
    add_wgmma_plans(gpu, with_operands_swapped(problem), Major::kK, true, fit.can_stage, plans);
  return plans;
}

}  // namespace samebits::gpu
