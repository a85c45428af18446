#include "cuda/sm90/grouped/plan.h"

#include <algorithm>
#include <array>

namespace samebits::gpu {
namespace {

constexpr int kFullRows = kMaxConsumers * kConsumerRows;
constexpr std::array kTileRows = {16, 32, 64, kFullRows};
// Of a large group's rows, those that are in flight together.
constexpr int kBandOfRows = 1024;

struct Shape {
  int tile_rows;
  int width;
  int cluster_m = 1;
  int cluster_n = 1;
};

std::span<const int> widths(const GroupedProblem& p) {
  const auto all = grouped_widths_of(p.whole.format == Format::kFp8 ? OperandFormat::kFp8
                                                                    : OperandFormat::kPlain);
  return p.cuts_k ? all.subspan(1) : all;
}

// Rows of tiles, if the groups are equal.
std::int64_t usual_tiles_down(const Groups& groups, int height) {
  return std::max(std::min(groups.count, groups.rows), groups.rows / height);
}

bool can_run(const Gpu& gpu, const GroupedProblem& p, const Shape& shape) {
  if (shape.cluster_m * shape.cluster_n == 1) return !p.cuts_k || shape.tile_rows == kFullRows;
  // Only TMA multicasts.
  return shape.tile_rows == kFullRows && shape.width >= 128 && gpu.resident_clusters[2] > 0 &&
         (shape.cluster_n == 1 || !p.tokens.exists());
}

GroupedPlan plan_of(const Gpu& gpu, const GroupedProblem& p, Major major, const Shape& shape) {
  GroupedPlan plan{.gemm = {.kernel = GemmPlan::Kernel::kWgmma,
                            .width = shape.width,
                            .major = major,
                            .consumers = ceil_div(shape.tile_rows, kConsumerRows),
                            .cluster_m = shape.cluster_m,
                            .cluster_n = shape.cluster_n,
                            .staged = true,
                            .is_grouped = true},
                   .tile_rows = shape.tile_rows};
  GemmPlan& gemm = plan.gemm;
  const GemmProblem tiled = as_tiled(p, plan);
  complete(gpu, tiled, gemm);
  gemm.prefetched_stages = 0;  // which weights is not known until the last kernel has ended
  if (p.cuts_k) {
    gemm.lead = 0;  // a tile may have fewer stages
    gemm.streams_weights = false;
    return plan;
  }
  const int height = shape.tile_rows * shape.cluster_m;
  const std::int64_t most = p.groups.most_tiles_down(height) * tiling_of(tiled, gemm).across;
  gemm.clusters = static_cast<int>(lesser(most, gpu.resident_clusters[gemm.cluster_size()]));
  gemm.band = kBandOfRows / height;
  gemm.streams_weights = p.groups.rows <= std::int64_t{p.groups.count} * height / 2;
  return plan;
}

Shape shape_for_depth(const GroupedProblem& p) {
  return {kFullRows, p.whole.n > 128 ? 256 : 128, p.whole.m > kFullRows ? 2 : 1};
}

Shape shape_for_rows(const Gpu& gpu, const GroupedProblem& p) {
  // Room for a group of twice the mean, since a second tile would read the weights again.
  const std::int64_t mean = ceil_div(p.groups.rows, p.groups.count);
  Shape shape{kFullRows, widths(p).front()};
  for (const int rows : kTileRows) {
    if (rows >= 2 * mean) shape.tile_rows = std::min(shape.tile_rows, rows);
  }
  if (shape.tile_rows < kConsumerRows)
    return shape;  // narrow tiles share memory's time most evenly
  const std::int64_t down = usual_tiles_down(p.groups, shape.tile_rows);
  for (const int width : widths(p)) {
    const bool fills = down * ceil_div(p.whole.n, width) >= 3 * gpu.multiprocessors;
    if (fills && p.whole.n > width / 2) shape.width = width;
  }
  if (mean < 2 * kFullRows) return shape;
  // Blocks side by side waste no rows. One above the other, they waste half a tile more.
  if (!p.tokens.exists() && ceil_div(p.whole.n, shape.width) % 2 == 0) {
    shape.cluster_n = 2;
  } else if (mean >= 16 * kFullRows) {
    shape.cluster_m = 2;
  }
  return shape;
}

}  // namespace

GemmProblem as_batch(const GroupedProblem& p) {
  GemmProblem batch = p.whole;
  batch.batch.append(p.groups.count, {{0, p.w_stride, p.out_stride, p.addend_stride, 0}});
  return batch;
}

GemmProblem as_tiled(const GroupedProblem& p, const GroupedPlan& plan) {
  GemmProblem tiled = as_batch(p);
  if (!p.cuts_k) tiled.m = std::int64_t{plan.tile_rows} * plan.gemm.cluster_m;
  if (p.gates) tiled.n = round_up(tiled.n, plan.gemm.width);  // its boxes are always whole
  return tiled;
}

std::vector<GroupedPlan> grouped_plans(const Gpu& gpu, const GroupedProblem& p, Major major) {
  std::vector<GroupedPlan> plans;
  for (const int rows : kTileRows) {
    for (const int width : widths(p)) {
      for (const Shape shape : {Shape{rows, width}, {rows, width, 2}, {rows, width, 1, 2}}) {
        if (can_run(gpu, p, shape)) plans.push_back(plan_of(gpu, p, major, shape));
      }
    }
  }
  return plans;
}

GroupedPlan choose_grouped_plan(const Gpu& gpu, const GroupedProblem& p, Major major) {
  const Shape shape = p.cuts_k ? shape_for_depth(p) : shape_for_rows(gpu, p);
  return plan_of(gpu, p, major,
                 can_run(gpu, p, shape) ? shape : Shape{shape.tile_rows, shape.width});
}

}  // namespace samebits::gpu
