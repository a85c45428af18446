#include "cuda/sm90/grouped/launch.h"

#include "cuda/common/tensor_map.h"
#include "cuda/sm90/gemm/launch.h"

namespace samebits::gpu {
namespace {

constexpr std::string_view kOp = "grouped_linear";

// 16-bit rows of contiguous columns, for a ClippedBox of that height.
template <std::size_t kRank>
TmaTensor<kRank> clipped(const void* data, std::int64_t columns, Axis rows, int height) {
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(data) - height * rows.stride * 2;
  TmaTensor<kRank> tensor{reinterpret_cast<const void*>(start), 2, {}};  // NOLINT(*-int-to-ptr)
  tensor.axes.fill({1, 0});
  tensor.axes[0] = {columns, 1};
  tensor.axes[1] = {height, rows.stride};
  tensor.axes[2] = {rows.size + 1, rows.stride};
  return tensor;
}

TmaTensor<4> clipped_output(const GroupedProblem& p) {
  const GemmProblem& whole = p.whole;
  return clipped<4>(whole.out.data, p.gates ? whole.n / 2 : whole.n,
                    {whole.m, whole.out.row_stride}, kWarpRows);
}

// For groups that divide K, where the operand has `width` rows.
TmaTensor<5> clipped_operand(const GroupedProblem& p, const Matrix<const void>& operand,
                             std::int64_t width) {
  return clipped<5>(operand.data, width, {p.whole.k, operand.column_stride},
                    TileTraits{}.block_k());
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
  const bool clips = p.cuts_k ? clipped_operand(p, whole.x, whole.m).is_addressable() &&
                                    clipped_operand(p, whole.w, whole.n).is_addressable()
                              : clipped_output(p).is_addressable();
  // With one row, TMA would not mind its stride; but the rows that are gathered are more.
  const bool has_aligned_rows = p.cuts_k || whole.x.row_stride * size_of(whole.x.dtype) % 16 == 0;
  return clips && has_aligned_rows ? fit.major : std::nullopt;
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
    params.x_map = clipped_operand(p, batch.x, batch.m)
                       .map(kOp, kConsumerRows, tile.block_k() / plan.gemm.cluster_n);
    params.w_map = clipped_operand(p, batch.w, batch.n)
                       .map(kOp, tile.chunk_columns(), tile.block_k() / plan.gemm.cluster_m);
  } else {
    const int columns = p.gates ? kGatesInChunk : tile.chunk_columns();
    params.out_map = clipped_output(p).map(kOp, columns, kWarpRows);
    params.w_scale_bytes = p.w_scale_stride * 4;
  }
  if (p.gates) params.w_map = gated_weights(p).map(kOp, tile.block_k(), kGatesInChunk, 2);
  if (p.tokens.exists()) {
    params.tokens = p.tokens;
    params.token_count = p.token_count;
    params.x = static_cast<const std::byte*>(batch.x.data);
    params.x_row_bytes = batch.x.row_stride * size_of(batch.x.dtype);
    params.shared.loaded_bytes -= tile.depth() * plan.tile_rows * kBlockRowBytes;
  }
  launch_kernel(gpu, kOp, launch, stream, params);
}

}  // namespace samebits::gpu
