// How the backward pass is cut into work items.
#pragma once

#include "arith/chain.h"
#include "cuda/attention/backward/work.h"
#include "cuda/attention/find_sequence.cuh"

namespace samebits::gpu::attention::backward {

// A tile that a thread block holds, and the tiles that stream past it. One side's are a sequence's
// keys, and the other's are its rows of queries, in their order.
struct WorkItem {
  Sequence sequence;
  int head;
  int first_held;
  // The rows from there on that take part. It ends at 0 where there is nothing to do, and at -1
  // once no work item is left.
  KeySpan held;
  KeySpan streamed;
  KeySpan seen_by_all;  // if the queries are held

  SAMEBITS_DEVICE bool is_last() const { return held.end < 0; }

  // Of tiles that have that many rows. A chain's steps have to start where they do in a sequence.
  SAMEBITS_DEVICE int first_streamed(Side side, int rows) const {
    return streamed.first & -(side == kKeys ? arith::ChainRules<arith::BFloat16>::kStep : rows);
  }
  SAMEBITS_DEVICE int tiles(Side side, int rows) const {
    return ceil_div(streamed.end - first_streamed(side, rows), rows);
  }

  // The whole warp calls this. Heads vary fastest, and a sequence starts with its longest items.
  // Keys come in their order, so a use of a page only ever waits for items that were dealt before.
  template <Side kSide>
  SAMEBITS_DEVICE static WorkItem number(const Work& work, unsigned long long ticket) {
    const AttentionProblem& p = work.problem.forward;
    const int* first_tiles = work.first_tiles(kSide);
    if (ticket / p.kv_heads >= first_tiles[p.sequences()]) return {.held = {0, -1}};
    const int tile = static_cast<int>(ticket / p.kv_heads);
    const int index = last_started(p.sequences(), tile, [&](int i) { return first_tiles[i]; });
    WorkItem item{.sequence = p.sequence(index), .head = static_cast<int>(ticket % p.kv_heads)};
    const QueryCounts counts = work.scratch.counts[index];
    if constexpr (kSide == kKeys) {
      item.hold_keys(work, counts, tile - first_tiles[index]);
    } else {
      item.hold_queries(work, counts, first_tiles[index + 1] - 1 - tile);
    }
    return item;
  }

  // The whole warp calls this. Returns the next that has something to do, or the last.
  template <Side kSide>
  SAMEBITS_DEVICE static WorkItem take(const Work& work) {
    WorkItem item{};
    while (item.held.end == 0) {
      unsigned long long ticket = 0;
      if (lane() == 0) ticket = atomicAdd(work.scratch.tickets + kSide, 1);
      item = number<kSide>(work, uniform(ticket));
    }
    return item;
  }

  // One of the sequence's rows. Its indices are safe even if the offsets ran backward.
  SAMEBITS_DEVICE QueryRow row(const Work& work, int index) const {
    QueryRow row = work.rows_of(sequence, head)[index];
    row.seen = min(max(row.seen, 0), sequence.keys);
    row.query = min(max(row.query, 0), sequence.queries - 1);
    return row;
  }

 private:
  // Each leading query sees further than the last, so those that see some of these lie together.
  SAMEBITS_DEVICE void hold_keys(const Work& work, const QueryCounts& counts, int tile) {
    const AttentionProblem& p = work.problem.forward;
    first_held = (sequence.first_key & -work.held_rows) + tile * work.held_rows;
    held = KeySpan{sequence.first_key, sequence.keys}.within(first_held, work.held_rows);
    const auto keys_of = [&](int i) { return p.span(sequence, row(work, (i - 1) * p.group).seen); };
    const int first =
        last_started(counts.leading + 1, first_held, [&](int i) { return keys_of(i).end; });
    if (first == counts.leading) return;
    int end = counts.seeing;
    if (p.has_window() && counts.of_repeating.within(first_held, held.end).size() == 0) {
      end = last_started(counts.leading + 1, first_held + held.end - 1,
                         [&](int i) { return keys_of(i).first; });
    }
    if (end > first) streamed = {first * p.group, end * p.group};
  }

  SAMEBITS_DEVICE void hold_queries(const Work& work, const QueryCounts& counts, int tile) {
    const AttentionProblem& p = work.problem.forward;
    first_held = tile * work.held_rows;
    held = KeySpan{0, counts.seeing * p.group}.within(first_held, work.held_rows);
    int least = sequence.keys;
    int most = 0;
    for (int i = lane(); i < held.end; i += 32) {
      const int seen = row(work, first_held + i).seen;
      least = min(least, seen);
      most = max(most, seen);
    }
    least = __reduce_min_sync(~0U, least);
    most = __reduce_max_sync(~0U, most);
    seen_by_all = {p.span(sequence, most).first, least};
    if (most > sequence.first_key) streamed = {p.span(sequence, least).first, most};
  }
};

}  // namespace samebits::gpu::attention::backward
