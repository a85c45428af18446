// Merges, in order, the segments that another kernel has spread over thread blocks.
#include "cuda/attention/config.h"
#include "cuda/attention/find_sequence.cuh"
#include "cuda/attention/work.h"
#include "cuda/common/pack.cuh"
#include "cuda/common/warp.cuh"

namespace samebits::gpu::attention {
namespace {

// Segments whose loads are in flight together. Empty ones fill the last batch, and change nothing.
constexpr int kBatch = 16;

template <class Config>
__global__ void __launch_bounds__(kMergeWarps * 32)
    merge(const AttentionProblem p, const Partials partials) {
  using T = typename Config::Element;
  constexpr int kHeadSize = Config::kHeadSize;
  constexpr int kColumns = kHeadSize / 32;
  using Values = Pack<float, kColumns>;
  const int query = blockIdx.x * kMergeWarps + threadIdx.x / 32;
  const int column = lane() * kColumns;
  const int token = query / p.heads();
  const int head = query % p.heads();
  // The next kernel can then get ready on the multiprocessors that the main one leaves idle.
  overlap_with_neighbours();
  if (token >= p.tokens()) return;
  const TokenParts parts = partials.tokens == nullptr ? TokenParts{} : partials.tokens[token];
  if (parts.count == 1 || (parts.count == 0 && partials.segments == 0)) return;
  int seen = parts.seen;
  std::int64_t start = parts.first_of(p, head);
  int segments = parts.count;
  if (parts.count == 0) {
    const Sequence s = sequence_of_token(p, token);
    seen = p.seen(s, token - p.first_token(s));
    const int first_segment = p.span(s, seen).first / kSegmentKeys;
    start = std::int64_t{query} * partials.segments + first_segment;
    segments = ceil_div(max(seen, 0), kSegmentKeys) - first_segment;
  }

  // Each thread works out how one segment joins, and then all apply them in order.
  arith::Weights total;
  float totals[kColumns] = {};
#pragma unroll 1
  for (int done = 0; done < segments; done += kBatch) {
    const std::int64_t first = start + done;
    const int count = min(segments - done, kBatch);
    const arith::Weights own = lane() < count ? partials.weights[first + lane()] : arith::Weights{};
    Values values[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < count)
        values[i] =
            Values::load_aligned(partials.values + first * kHeadSize + column + i * kHeadSize);
    }
    const float neighbour = __shfl_up_sync(~0U, own.top, 1);
    arith::Weights before{lane() == 0 ? total.top : neighbour};
#pragma unroll
    for (int distance = 1; distance < kBatch; distance *= 2) {
      before.top = arith::top_score(before.top, __shfl_up_sync(~0U, before.top, distance));
    }
    const auto own_merge = arith::SegmentMerge(before, own, p.rate);
    total.top = __shfl_sync(~0U, before.top, kBatch - 1);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto merged = of_lane(own_merge, i);
      total.sum = merged(total.sum, __shfl_sync(~0U, own.sum, i));
#pragma unroll
      for (int j = 0; j < kColumns; ++j) totals[j] = merged(totals[j], values[i][j]);
    }
  }

  const arith::AttentionResult result = p.result(total, seen, head);
  if (p.lse != nullptr && lane() == 0) p.lse[query] = result.log_sum_exp();
  if (column >= p.head_size) return;
  T* out = p.of_token<T>(p.out, token, head) + column * p.out.stride;
#pragma unroll
  for (int j = 0; j < kColumns; ++j) out[j * p.out.stride] = arith::narrow<T>(result(totals[j]));
}

}  // namespace

const void* merge_kernel(const AttentionProblem& problem) {
  return with_config(
      problem, []<class Config>(Config) { return reinterpret_cast<const void*>(merge<Config>); });
}

}  // namespace samebits::gpu::attention
