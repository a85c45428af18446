#include "cuda/sm90/grouped/plan.h"

#include <algorithm>
#include <array>

namespace samebits::gpu {
namespace {

constexpr int kFullRows = kMaxConsumers * kConsumerRows;
constexpr std::array kTileRows = {32, 64, kFullRows};
// Of a large group's rows, those that are in flight together.
constexpr int kBandOfRows = 1024;

struct Shape {
  int tile_rows;
  int width;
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

GroupedPlan plan_of(const Gpu& gpu, const GroupedProblem& p, Major major, const Shape& shape) {
  GroupedPlan plan{.gemm = {.kernel = GemmPlan::Kernel::kWgmma,
                            .width = shape.width,
                            .major = major,
                            .consumers = ceil_div(shape.tile_rows, kConsumerRows),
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
  const int height = shape.tile_rows;
  const std::int64_t most = p.groups.most_tiles_down(height) * tiling_of(tiled, gemm).across;
  gemm.clusters = static_cast<int>(lesser(most, gpu.resident_clusters[1]));
  gemm.band = kBandOfRows / height;
  gemm.streams_weights = p.groups.rows <= std::int64_t{p.groups.count} * height / 2;
  return plan;
}

Shape shape_for_rows(const Gpu& gpu, const GroupedProblem& p) {
  // Room for a group of twice the mean, since a second tile would read the weights again.
  const std::int64_t mean = ceil_div(p.groups.rows, p.groups.count);
  Shape shape{kFullRows, widths(p).front()};
  for (const int rows : kTileRows) {
    if (rows >= 2 * mean) shape.tile_rows = std::min(shape.tile_rows, rows);
  }
  // Narrow tiles share memory's time most evenly.
  if (shape.tile_rows < kConsumerRows) return shape;
  const std::int64_t down = usual_tiles_down(p.groups, shape.tile_rows);
  for (const int width : widths(p)) {
    const bool fills = down * ceil_div(p.whole.n, width) >= 3 * gpu.multiprocessors;
    if (fills && p.whole.n > width / 2) shape.width = width;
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
  if (!p.cuts_k) tiled.m = plan.tile_rows;
  if (p.gates) tiled.n = round_up(tiled.n, plan.gemm.width);  // its boxes are always whole
  return tiled;
}

std::vector<GroupedPlan> grouped_plans(const Gpu& gpu, const GroupedProblem& p, Major major) {
  std::vector<GroupedPlan> plans;
  for (const int rows : kTileRows) {
    for (const int width : widths(p)) {
      if (!p.cuts_k || rows == kFullRows) plans.push_back(plan_of(gpu, p, major, {rows, width}));
    }
  }
  return plans;
}

GroupedPlan choose_grouped_plan(const Gpu& gpu, const GroupedProblem& p, Major major) {
  const Shape shape =
      p.cuts_k ? Shape{kFullRows, p.whole.n > 128 ? 256 : 128} : shape_for_rows(gpu, p);
  return plan_of(gpu, p, major, shape);
}

}  // namespace samebits::gpu
