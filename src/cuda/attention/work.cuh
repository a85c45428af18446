// How attention is cut into works, from lengths that only the device knows.
#pragma once

#include "cuda/attention/params.h"
#include "cuda/attention/warp.cuh"

namespace samebits::gpu::attention {

struct Work {
  Sequence sequence;
  int head;
  int first_row;
  int rows;   // 0 where the numbering has a gap, and -1 once no work is left
  int split;  // the first of its segments
  int least;  // the keys that every row sees
  int most;   // the keys that some row sees
  int tiles;
  int plain_tiles;  // the first few, which every row sees whole

  SAMEBITS_DEVICE bool is_last() const { return rows < 0; }

  // The whole warp calls this. Heads vary fastest, so that what runs at once costs about the same,
  // and a sequence starts from its last rows, which see the most. Only the first `splits` count.
  SAMEBITS_DEVICE static Work number(const Params& params, int index, int splits) {
    const AttentionProblem& p = params.problem;
    Work work{};
    work.rows = -1;
    work.split = index / params.works;
    if (work.split >= splits) return work;
    work.head = index % p.kv_heads;
    int block = index % params.works / p.kv_heads;
    if (p.is_packed()) {
      const auto first_block = [&](int i) { return first_block_of(p, i, p.first_query_of(i)); };
      work.sequence = p.sequence(find_sequence(p, block, first_block));
      // Only empty ones follow, unless another split does.
      if (work.sequence.first_query == p.queries && work.split + 1 == splits) return work;
      block -= first_block_of(p, work.sequence.index, work.sequence.first_query);
    } else {
      const int blocks = ceil_div(p.queries * p.group, kBlockRows);
      work.sequence = p.sequence(block / blocks);
      block %= blocks;
    }
    const int rows = work.sequence.queries * p.group;
    work.first_row = (ceil_div(rows, kBlockRows) - 1 - block) * kBlockRows;
    work.rows = work.first_row < 0 ? 0 : min(rows - work.first_row, kBlockRows);
    if (work.rows > 0) work.count_keys(params);
    return work;
  }

  SAMEBITS_DEVICE int first_key(const Params& params, int tile) const {
    const int within = tile & (kSegmentTiles - 1);
    return ((tile - within) * params.splits + within) * kTileKeys + split * kSegmentKeys;
  }

  // For one of the block's rows; see AttentionProblem::seen. Rows beyond the last repeat it.
  SAMEBITS_DEVICE int seen(const AttentionProblem& p, int row) const {
    return p.seen(sequence, (first_row + min(row, rows - 1)) / p.group);
  }

 private:
  SAMEBITS_DEVICE void count_keys(const Params& params) {
    const AttentionProblem& p = params.problem;
    least = seen(p, 0);
    most = seen(p, kBlockRows);
    if (p.keys_seen.exists()) {
#pragma unroll 1
      for (int row = lane(); row < rows; row += 32) {
        const int count = seen(p, row);
        least = min(least, count);
        most = max(most, count);
      }
      least = __reduce_min_sync(~0U, least);
      most = __reduce_max_sync(~0U, most);
    }
    // Rows that see nothing still have results, and get them from one tile that is all hidden.
    tiles = own_tiles(params, ceil_div(max(most, params.splits == 1 ? 1 : 0), kTileKeys));
    plain_tiles = own_tiles(params, max(least, 0) / kTileKeys);
  }

  // Of a sequence's first `count`.
  SAMEBITS_DEVICE int own_tiles(const Params& params, int count) const {
    const int round = params.splits * kSegmentTiles;
    return count / round * kSegmentTiles +
           min(max(count % round - split * kSegmentTiles, 0), kSegmentTiles);
  }
};

}  // namespace samebits::gpu::attention
