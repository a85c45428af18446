// The host's side of the wgmma kernel: what TMA can address, its tensor maps, and the launch.
#include "cuda/sm90/gemm/launch.h"

#include <algorithm>
#include <initializer_list>

#include "core/fail.h"
#include "cuda/common/tensor_map.h"
#include "cuda/rowwise/launch.h"

namespace samebits::gpu {
namespace {

// Dimension `inward` of the batch, counted from its innermost, for one operand. An operand that is
// broadcast along it has a size of 1 there.
Axis batch_axis(const GemmProblem& p, int inward, GemmProblem::Operand operand) {
  const int dim = p.batch.rank - 1 - inward;
  if (dim < 0 || p.batch.strides[dim].of[operand] == 0) return {1, 0};
  return {p.batch.sizes[dim], p.batch.strides[dim].of[operand]};
}

TmaTensor<5> input_tensor(const GemmProblem& p, GemmProblem::Operand operand, Major major) {
  const Matrix<const void>& matrix = operand == GemmProblem::kX ? p.x : p.w;
  const Axis k{p.shard_length(), matrix.column_stride};
  const Axis rows{operand == GemmProblem::kX ? p.m : p.n, matrix.row_stride};
  const Axis shards{p.shards, k.size * k.stride};
  return {matrix.data,
          size_of(matrix.dtype),
          {major == Major::kK ? k : rows, major == Major::kK ? rows : k, shards,
           batch_axis(p, 0, operand), batch_axis(p, 1, operand)}};
}

TmaTensor<4> output_tensor(const GemmProblem& p) {
  return {p.out.data,
          size_of(p.out.dtype),
          {Axis{p.n, p.out.column_stride}, Axis{p.m, p.out.row_stride},
           batch_axis(p, 0, GemmProblem::kOut), batch_axis(p, 1, GemmProblem::kOut)}};
}

BatchDimension batch_dimension(const GemmProblem& p, int inward) {
  const Axis out = batch_axis(p, inward, GemmProblem::kOut);
  return {.size = static_cast<int>(out.size),
          .moves_x = batch_axis(p, inward, GemmProblem::kX).size > 1,
          .moves_w = batch_axis(p, inward, GemmProblem::kW).size > 1,
          .out_stride = out.stride,
          .addend_stride = batch_axis(p, inward, GemmProblem::kAddend).stride};
}

// See wgmma_kernel.
DType half_of(const GemmProblem& p) {
  if (p.format == Format::kPlain) return p.x.dtype;
  if (p.out.dtype != DType::kFloat32) return p.out.dtype;
  return p.addend.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

const void* kernel_for(const WgmmaVariant& variant) {
  const int width = variant.tile.width;
  const bool float_out = variant.tile.out_bytes == 4;
  return with_variant(variant, [&]<OperandFormat kFormat, class Half>() {
    if (variant.tile.major == Major::kK) return wgmma_kernel<kFormat, Half>(width, float_out);
    return variant.tile.major == Major::kN
               ? wgmma_kernel<OperandFormat::kPlain, Half, Major::kN>(width, float_out)
               : wgmma_kernel<OperandFormat::kPlain, Half, Major::kMN>(width, float_out);
  });
}

bool scales_fit(const GemmProblem& p) {
  const auto are_near = [](const Scales& scales) {
    return std::max(scales.row_stride, scales.group_stride) < kLargestExtent / 4;
  };
  const bool whole_steps =
      p.format != Format::kMxfp8 || (p.shard_length() % 16 == 0 && p.k <= kLargestExtent);
  return p.format == Format::kPlain ||
         (p.batch.rank == 0 && whole_steps && are_near(p.x_scales) && are_near(p.w_scales));
}

// For OperandFormat::kMxfp8Rows: the scales lie four to a word, and a shard is whole words.
bool scales_are_words(const GemmProblem& p) {
  return is_aligned(p.w_scales.data, 4) && p.w_scales.row_stride % 4 == 0 &&
         p.w_scales.group_stride == 1 && p.shard_length() % kGroupColumns == 0;
}

TileScales tile_scales(const Scales& scales, OperandFormat format) {
  return {static_cast<const std::byte*>(scales.data),
          static_cast<int>(scales.row_stride * (format == OperandFormat::kFp8 ? 4 : 1)),
          static_cast<int>(scales.group_stride * (format == OperandFormat::kMxfp8Columns ? 1 : 4)),
          scales.row_shift};
}

// Whether each shard's scales of a row are aligned runs of kScalesAtOnce words.
bool lie_side_by_side(const TileScales& scales, std::int64_t shard_length) {
  constexpr int kBytes = kScalesAtOnce * 4;
  return scales.group_stride == 4 && scales.row_stride % kBytes == 0 &&
         is_aligned(scales.data, kBytes) && shard_length % (kScalesAtOnce * kGroupColumns) == 0;
}

std::optional<Major> major_of(const Gpu& gpu, const GemmProblem& p) {
  const auto has_kernel = [&](DType dtype) {
    return dtype == half_of(p) || dtype == DType::kFloat32;
  };
  const bool addend_fits =
      !p.has_addend() || (has_kernel(p.addend.dtype) && (p.addend.column_stride <= 1 || p.n == 1));
  if (!gpu.is_hopper() || p.x.dtype == DType::kFloat32 || p.k == 0 || p.batch.rank > 2 ||
      !has_kernel(p.out.dtype) || (p.out.column_stride != 1 && p.n > 1) || !addend_fits ||
      !scales_fit(p) ||
      p.batch.count * ceil_div(p.m, kWarpRows) * ceil_div(p.n, kWarpRows) > kLargestExtent) {
    return std::nullopt;
  }
  const auto lies = [&](GemmProblem::Operand operand, Major major) {
    return (major == Major::kK || p.format == Format::kPlain) &&
           input_tensor(p, operand, major).is_addressable();
  };
  if (lies(GemmProblem::kX, Major::kK)) {
    if (lies(GemmProblem::kW, Major::kK)) return Major::kK;
    if (lies(GemmProblem::kW, Major::kN)) return Major::kN;
  }
  // The last tile ends at M, and a box has to start on 16 bytes.
  if (lies(GemmProblem::kX, Major::kMN) && lies(GemmProblem::kW, Major::kMN) && p.m % 8 == 0) {
    return Major::kMN;
  }
  return std::nullopt;
}

}  // namespace

WgmmaVariant variant_of(const GemmProblem& problem, const GemmPlan& plan) {
  return {half_of(problem), tile_traits(problem, plan)};
}

Launch configure_wgmma(const void* kernel, WgmmaParams& params, const GemmProblem& problem,
                       const GemmProblem& tiled, const GemmProblem& stored, const GemmPlan& plan) {
  std::optional<GemmProblem> swapped[2];
  const GemmProblem& p =
      plan.swapped ? swapped[0].emplace(with_operands_swapped(problem)) : problem;
  const GemmProblem& part = plan.swapped ? swapped[1].emplace(with_operands_swapped(tiled)) : tiled;
  const TileTraits tile = tile_traits(p, plan);
  const Major major = plan.major;
  params.tiling = tiling_of(part, plan);
  params.shared = shared_layout(part, plan);
  params.m = static_cast<int>(p.m);
  params.n = static_cast<int>(p.n);
  params.shards = static_cast<int>(p.shards / plan.split);
  params.shard_length = static_cast<int>(p.shard_length());
  params.stages_per_shard = static_cast<int>(stages_per_shard(p, tile));
  params.blocks_per_shard = static_cast<int>(ceil_div(p.shard_length(), tile.block_k()));
  params.prefetched_stages = plan.prefetched_stages;
  params.lead = plan.lead;
  params.joins = p.joins();
  params.staged = plan.staged;
  params.transposes = plan.swapped;
  params.streams_weights = plan.streams_weights;
  params.inner = batch_dimension(p, 0);
  params.outer = batch_dimension(p, 1);
  params.weights = p.w;
  params.out = p.out;
  params.addend = p.addend;
  params.alpha = p.alpha;
  params.beta = p.beta;
  params.scaling = scaling_of(p);
  params.x_scales = tile_scales(p.x_scales, tile.format);
  params.copies_scales_at_once =
      (p.scales_each_chain || tile.format == OperandFormat::kMxfp8Rows) &&
      lie_side_by_side(params.x_scales, p.shard_length());
  params.w_scales = tile_scales(p.w_scales, tile.format);

  params.x_map = major == Major::kMN
                     ? input_tensor(p, GemmProblem::kX, major)
                           .map("matmul", kConsumerRows, tile.block_k() / plan.cluster_n)
                     : input_tensor(p, GemmProblem::kX, Major::kK)
                           .map("matmul", tile.block_k(), x_box_rows(part, plan));
  const auto w = input_tensor(p, GemmProblem::kW, major);
  params.w_map = major == Major::kK
                     ? w.map("matmul", tile.block_k(), w_box_rows(part, plan))
                     : w.map("matmul", tile.chunk_columns(), tile.block_k() / plan.cluster_m);
  if (plan.staged) {
    const auto out = output_tensor(stored);
    params.out_map = plan.swapped ? out.map("matmul", kWarpRows, tile.chunk_columns())
                                  : out.map("matmul", tile.chunk_columns(), kWarpRows);
  }

  const int cluster = plan.cluster_size();
  return {.kernel = kernel,
          .blocks = std::int64_t{plan.clusters} * cluster,
          .threads = (plan.consumers * kConsumerWarps + tile.producers(plan.consumers)) * 32U,
          .cluster = cluster,
          .shared_bytes = shared_bytes(params.shared, plan),
          .overlaps_previous = true};
}

WgmmaFit wgmma_fit(const Gpu& gpu, const GemmProblem& p) {
  WgmmaFit fit{major_of(gpu, p)};
  fit.can_stage = size_of(p.out.dtype) == 2 && p.n % 8 == 0 && output_tensor(p).is_addressable();
  // Scales for each chain are cheap along the rows only, which is where x has most of them.
  fit.can_swap = fit.major == Major::kK &&
                 (p.format == Format::kMxfp8 ? scales_are_words(p) : fit.can_stage) &&
                 p.addend.row_stride <= 1 && !p.scales_each_chain;
  fit.scaling = scaling_of(p);
  return fit;
}

void launch_wgmma(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan, Stream stream) {
  WgmmaParams params{};
  const Launch launch = configure_wgmma(kernel_for(variant_of(problem, plan)), params, problem,
                                        problem, problem, plan);
  launch_kernel(gpu, "matmul", launch, stream, params);
}

void prepare_x(const Gpu& gpu, RowProblem prepare, const GemmProblem& problem, const GemmPlan& plan,
               Stream stream) {
  prepare.interleaves = problem.format == Format::kMxfp8 && plan.swapped;
  rows(gpu, prepare, stream);
}

void measure_clusters(Gpu& gpu) {
  gpu.resident_clusters[1] = gpu.multiprocessors;
  for (int size = 2; size <= Gpu::kLargestCluster; size *= 2) {
    gpu.resident_clusters[size] =
        count_resident_clusters(gpu, {.kernel = kernel_for({DType::kBFloat16, {kWidths[0], 2}}),
                                      .blocks = size,
                                      .threads = kWarpgroupThreads,
                                      .cluster = size,
                                      .shared_bytes = gpu.shared_memory});
  }
}

}  // namespace samebits::gpu
