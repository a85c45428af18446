#include "cuda/sm90/grouped/launch.h"

#include <cstdlib>
#include <limits>

#include "cuda/common/tensor_map.h"
#include "cuda/sm90/gemm/launch.h"
#include "cuda/sm90/grouped/sequence_sums.h"

namespace samebits::gpu {
namespace {

constexpr std::string_view kOp = "grouped_linear";

// Times ClippedBox::kFar, this many elements are a multiple of 2^64 bytes.
constexpr std::int64_t kWrappingStride = std::int64_t{1} << 34;

// Even if there is only one row, for which TMA would not mind.
bool can_clip(std::int64_t row_stride) {
  return row_stride > 0 && row_stride % 8 == 0 && row_stride < kWrappingStride;
}

// 16-bit rows of contiguous columns, for a ClippedBox.
template <std::size_t kRank>
TmaTensor<kRank> clipped(const void* data, std::int64_t columns, Axis rows) {
  TmaTensor<kRank> tensor{data, 2, {}};
  tensor.axes.fill({1, 0});
  tensor.axes[0] = {columns, 1};
  tensor.axes[1] = {ClippedBox::kFar, rows.stride};
  tensor.axes[2] = {rows.size + 1, rows.stride};
  tensor.axes[3] = {ClippedBox::kFar + 1, kWrappingStride - rows.stride};
  return tensor;
}

// For groups that divide K.
bool can_clip_operands(const GemmProblem& p) {
  return can_clip(p.x.column_stride) && can_clip(p.w.column_stride);
}

void clip_operands(WgmmaParams& params, const GemmProblem& p, const TileTraits& tile) {
  params.x_map = clipped<5>(p.x.data, p.m, {p.k, p.x.column_stride})
                     .map(kOp, kConsumerRows, tile.block_k() / params.tiling.cluster_n);
  params.w_map = clipped<5>(p.w.data, p.n, {p.k, p.w.column_stride})
                     .map(kOp, tile.chunk_columns(), tile.block_k() / params.tiling.cluster_m);
  params.inner.moves_x = params.inner.moves_w = true;
}

TmaTensor<5> gated_weights(const GroupedProblem& p) {
  const GemmProblem& whole = p.whole;
  const Axis gates{whole.n / 2, whole.w.row_stride};
  const Axis groups{p.w_stride == 0 ? 1 : p.groups.count, p.w_stride};
  return {
      whole.w.data, 2, {Axis{whole.k, 1}, gates, {2, gates.size * gates.stride}, groups, {1, 0}}};
}

}  // namespace

std::optional<Major> grouped_major(const Gpu& gpu, const GroupedProblem& p) {
  const GemmProblem& whole = p.whole;
  const WgmmaFit fit = wgmma_fit(gpu, whole);
  const auto steps_evenly = [&](std::int64_t stride, DType dtype) {
    return stride == 0 ||
           TmaTensor<2>{nullptr, size_of(dtype), {Axis{1, 1}, {p.groups.count, stride}}}
               .is_addressable();
  };
  const std::int64_t down = p.cuts_k ? p.groups.count * ceil_div(whole.m, kWarpRows)
                                     : p.groups.count + whole.m / kWarpRows;
  if (!fit.major || !fit.can_stage || !steps_evenly(p.w_stride, whole.w.dtype) ||
      !steps_evenly(p.out_stride, whole.out.dtype) || (fit.major == Major::kMN) != p.cuts_k ||
      down * ceil_div(whole.n, kWarpRows) > kLargestExtent || whole.k > kLargestExtent / 2) {
    return std::nullopt;
  }
  const bool clips = p.cuts_k ? can_clip_operands(whole) : can_clip(whole.out.row_stride);
  return clips ? fit.major : std::nullopt;
}

bool can_gather(const GroupedProblem& p) {
  const std::int64_t size = size_of(p.whole.x.dtype);
  const std::int64_t row_bytes = p.whole.x.row_stride * size;
  return p.whole.k * size % 16 == 0 && row_bytes % 16 == 0 && std::abs(row_bytes) <= kLargestExtent;
}

void launch_wgmma(const Gpu& gpu, const GroupedProblem& p, const GroupedPlan& plan, Stream stream) {
  const GemmProblem batch = as_batch(p);
  const WgmmaVariant variant = variant_of(batch, plan.gemm);
  const TileTraits& tile = variant.tile;
  const void* kernel = with_half(
      variant.half, [&]<class Half>(Half) { return grouped_kernel<Half>(tile, p.gates); });
  GemmProblem stored = batch;
  stored.n /= p.gates ? 2 : 1;
  GroupedParams params{};
  const Launch launch =
      configure_wgmma(kernel, params, batch, as_tiled(p, plan), stored, plan.gemm);
  params.groups = p.groups;
  if (p.cuts_k) {
    clip_operands(params, batch, tile);
  } else {
    const int columns = p.gates ? kGatesInChunk : tile.chunk_columns();
    params.out_map = clipped<4>(stored.out.data, stored.n, {stored.m, stored.out.row_stride})
                         .map(kOp, columns, kWarpRows);
    params.w_scale_bytes = p.w_scale_stride * 4;
  }
  if (p.gates) params.w_map = gated_weights(p).map(kOp, tile.block_k(), kGatesInChunk, 2);
  if (p.tokens.exists()) {
    params.tokens = p.tokens;
    params.token_count = p.token_count;
    params.x = static_cast<const std::byte*>(batch.x.data);
    params.x_row_bytes = static_cast<int>(batch.x.row_stride * size_of(batch.x.dtype));
    params.shared.loaded_bytes -= tile.depth() * plan.tile_rows * kBlockRowBytes;
  }
  launch_kernel(gpu, kOp, launch, stream, params);
}

bool fits_wgmma(const Gpu& gpu, const ProductTerms& p) {
  const GemmProblem batch = as_batch(p.product);
  // A thread moves its sums in pairs.
  return wgmma_fit(gpu, batch).major == Major::kMN && can_clip_operands(batch) &&
         batch.k <= kLargestExtent / 2 && batch.n % 2 == 0 && is_aligned(p.sums.data, 16);
}

void launch_wgmma(const Gpu& gpu, const ProductTerms& p, Stream stream) {
  const GemmProblem batch = as_batch(p.product);
  // A square tile alone would need more of L2's bandwidth than there is.
  const bool pairs = batch.m > kMaxConsumers * kConsumerRows && gpu.resident_clusters[2] > 0;
  GemmPlan plan{.kernel = GemmPlan::Kernel::kWgmma,
                .width = kSequenceTileWidth,
                .major = Major::kMN,
                .consumers = kMaxConsumers,
                .cluster_m = pairs ? 2 : 1,
                .is_grouped = true};
  complete(gpu, batch, plan);
  plan.prefetched_stages = 0;  // which rows is not known until the last kernel has ended
  plan.streams_weights = false;
  SequenceParams params{};
  const Launch launch =
      configure_wgmma(sequence_sums_kernel(batch.x.dtype), params, batch, batch, batch, plan);
  clip_operands(params, batch, tile_traits(batch, plan));
  // A tile that moved back from an edge would add to its neighbour's sums.
  params.tiling.last_row = params.tiling.last_column = std::numeric_limits<int>::max();
  params.spans = p.spans;
  params.sums = p.sums;
  launch_kernel(gpu, "add_products", launch, stream, params);
}

}  // namespace samebits::gpu
