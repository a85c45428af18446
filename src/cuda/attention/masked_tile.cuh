// What a warp does in the forward pass with a tile that some of the block's rows see only in part.
#pragma once

#include "cuda/attention/online_softmax.cuh"
#include "cuda/attention/spoiled_keys.cuh"
#include "cuda/attention/work_item.cuh"

namespace samebits::gpu::attention {

// The keys of the tile that one of this thread's two rows sees.
template <int kBlockRows>
SAMEBITS_DEVICE KeySpan seen_of_tile(const Work& work, const Assignment<kBlockRows>& own, int warp,
                                     int tile, int half) {
  return work.problem.span(own.item.sequence, own.seen[warp * kWarpRows + pair_row(half)])
      .within(own.item.keys.first_key(work, tile), kTileKeys);
}

template <class Config, int kBlockRows>
SAMEBITS_DEVICE void hide_unseen(Scores& scores, const Work& work,
                                 const Assignment<kBlockRows>& own, int warp, int tile) {
  const KeySpan seen[] = {seen_of_tile(work, own, warp, tile, 0),
                          seen_of_tile(work, own, warp, tile, 1)};
  const int ends[] = {seen[0].end - column_of(0), seen[1].end - column_of(0)};
#pragma unroll
  for (int i = 0; i < kTileKeys / 2; ++i) {
    if (i / 4 * 8 + i % 2 >= ends[row_of(i)]) scores[i] = -INFINITY;
  }
  if (unlikely(!Config::kIsPlain && __any_sync(~0U, (seen[0].first | seen[1].first) != 0))) {
    const int firsts[] = {seen[0].first - column_of(0), seen[1].first - column_of(0)};
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      if (i / 4 * 8 + i % 2 < firsts[row_of(i)]) scores[i] = -INFINITY;
    }
  }
}

// What was set aside from the tile of v spoils its column, in the rows that see it. Which column
// that was is read from global memory.
template <class T, int kCount, int kBlockRows>
SAMEBITS_DEVICE void restore_non_finite(float (&values)[kCount], const SpoiledKeys& spoiled,
                                        const Work& work, const Assignment<kBlockRows>& own,
                                        int warp, int tile) {
  if (!unlikely(__any_sync(~0U, spoiled.any()))) return;
  const AttentionProblem& p = work.problem;
  const WorkItem& item = own.item;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const KeySpan seen = seen_of_tile(work, own, warp, tile, half);
    std::uint64_t columns = 0;  // of this thread's
#pragma unroll 1
    for (int key = seen.first; key < seen.end; ++key) {
      if (!spoiled.has(key)) continue;
      const T* v = p.key<T>(p.v, item.sequence, item.head, item.keys.first_key(work, tile) + key);
#pragma unroll 1
      for (int i = 0; i < p.head_size / 4; ++i) {
        if ((columns >> i & 1) != 0) continue;
        const int column = pair_column(i & -2) + i % 2;
        if (v == nullptr || !arith::is_finite(v[column * p.v.stride])) columns |= 1ULL << i;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (row_of(i) == half && (columns >> (i / 4 * 2 + i % 2) & 1) != 0) values[i] = NAN;
    }
  }
  __syncwarp();
}

}  // namespace samebits::gpu::attention
