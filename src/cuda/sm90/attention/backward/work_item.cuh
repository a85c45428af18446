// How the backward pass is cut into work items.
#pragma once

#include "arith/chain.h"
#include "cuda/sm90/attention/backward/params.h"
#include "cuda/sm90/attention/find_sequence.cuh"

namespace samebits::gpu::attention::backward {

// A tile that a thread block holds, and the tiles that stream past it. One side's are a sequence's
// keys, and the other's are its rows of queries, in their order.
struct WorkItem {
  Sequence sequence;
  int head;
  int first_held;
  int held;  // 0 where there is nothing to do, and -1 once no work item is left
  int first_streamed;
  int end_streamed;
  int seen_by_all;  // of the keys, if the queries are held

  SAMEBITS_DEVICE bool is_last() const { return held < 0; }

  // Keys that nothing sees still take their turns, and get zeros from one tile that is all hidden.
  SAMEBITS_DEVICE int tiles() const {
    return is_last() ? 0 : max(ceil_div(end_streamed - first_streamed, kTileKeys), 1);
  }

  // The whole warp calls this. Heads vary fastest, and a sequence starts with its longest items.
  // Keys come in their order, so a use of a page only ever waits for items that were dealt before.
  template <Side kSide>
  SAMEBITS_DEVICE static WorkItem number(const Params& params, unsigned long long ticket) {
    const AttentionProblem& p = params.problem.forward;
    const int* first_tiles = params.first_tiles(kSide);
    if (ticket / p.kv_heads >= first_tiles[p.sequences()]) return {.held = -1};
    const int tile = static_cast<int>(ticket / p.kv_heads);
    const int index = last_started(p.sequences(), tile, [&](int i) { return first_tiles[i]; });
    WorkItem item{.sequence = p.sequence(index), .head = static_cast<int>(ticket % p.kv_heads)};
    const QueryCounts counts = params.scratch.counts[index];
    if constexpr (kSide == kKeys) {
      item.hold_keys(params, counts, tile - first_tiles[index]);
    } else {
      item.hold_queries(params, counts, first_tiles[index + 1] - 1 - tile);
    }
    return item;
  }

  // One of the sequence's rows. Its indices are safe even if the offsets ran backward.
  SAMEBITS_DEVICE QueryRow row(const Params& params, int index) const {
    QueryRow row = params.rows_of(sequence, head)[index];
    row.seen = min(max(row.seen, 0), sequence.keys);
    row.query = min(max(row.query, 0), sequence.queries - 1);
    return row;
  }

 private:
  // Each leading query sees more keys than the last, so those that see none of these come first.
  SAMEBITS_DEVICE void hold_keys(const Params& params, const QueryCounts& counts, int tile) {
    const int group = params.problem.forward.group;
    first_held = tile * kTileKeys;
    held = min(sequence.keys - first_held, kTileKeys);
    const int skipped = last_started(counts.leading + 1, first_held,
                                     [&](int i) { return row(params, (i - 1) * group).seen; });
    if (skipped == counts.leading) return;
    first_streamed = skipped * group & -arith::ChainRules<arith::BFloat16>::kStep;
    end_streamed = counts.seeing * group;
  }

  SAMEBITS_DEVICE void hold_queries(const Params& params, const QueryCounts& counts, int tile) {
    first_held = tile * kBlockRows;
    held = min(max(counts.seeing * params.problem.forward.group - first_held, 0), kBlockRows);
    if (held == 0) return;
    seen_by_all = sequence.keys;
#pragma unroll
    for (int done = 0; done < kBlockRows; done += 32) {
      const int seen = row(params, first_held + min(done + lane(), held - 1)).seen;
      seen_by_all = min(seen_by_all, seen);
      end_streamed = max(end_streamed, seen);
    }
    seen_by_all = __reduce_min_sync(~0U, seen_by_all);
    end_streamed = __reduce_max_sync(~0U, end_streamed);
  }
};

}  // namespace samebits::gpu::attention::backward
