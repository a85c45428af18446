// How attention is cut into work items, from lengths that only the device knows.
#pragma once

#include "cuda/attention/find_sequence.cuh"
#include "cuda/attention/key_range.cuh"
#include "cuda/common/warp.cuh"

namespace samebits::gpu::attention {

// A block of query rows that share a head of keys, and the keys that they visit.
struct WorkItem {
  Sequence sequence;
  int head;
  int first_row;
  int rows;  // 0 where the numbering has a gap, and -1 once no work item is left
  KeyRange keys;

  SAMEBITS_DEVICE bool is_last() const { return rows < 0; }

  // The whole warp calls this. Heads vary fastest, so that what runs at once costs about the same,
  // and a sequence starts from its last rows, which see the most. Only the first `splits` count.
  template <int kBlockRows>
  SAMEBITS_DEVICE static WorkItem number(const Work& work, int index, int splits) {
    const AttentionProblem& p = work.problem;
    WorkItem item{};
    item.rows = -1;
    item.keys.split = index / work.items_per_split;
    if (item.keys.split >= splits) return item;
    item.head = index % p.kv_heads;
    int block = index % work.items_per_split / p.kv_heads;
    if (p.is_packed()) {
      const auto first_block = [&](int i) {
        return first_block_of(p, kBlockRows, i, p.first_query_of(i));
      };
      item.sequence = p.sequence(last_started(p.sequences(), block, first_block));
      // Only empty ones follow, unless another split does.
      if (item.sequence.first_query == p.queries && item.keys.split + 1 == splits) return item;
      block -= first_block_of(p, kBlockRows, item.sequence.index, item.sequence.first_query);
    } else {
      const int blocks = ceil_div(p.queries * p.group, kBlockRows);
      item.sequence = p.sequence(block / blocks);
      block %= blocks;
    }
    const int rows = item.sequence.queries * p.group;
    item.first_row = (ceil_div(rows, kBlockRows) - 1 - block) * kBlockRows;
    item.rows = item.first_row < 0 ? 0 : min(rows - item.first_row, kBlockRows);
    if (item.rows > 0) item.count_keys(work);
    return item;
  }

  // For one of the block's rows; see AttentionProblem::seen. Rows beyond the last repeat it.
  SAMEBITS_DEVICE int seen(const AttentionProblem& p, int row) const {
    return p.seen(sequence, (first_row + min(row, rows - 1)) / p.group);
  }

 private:
  SAMEBITS_DEVICE void count_keys(const Work& work) {
    const AttentionProblem& p = work.problem;
    int least = seen(p, 0);
    int most = seen(p, rows - 1);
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
    keys.count_tiles(work, sequence, least, most);
  }
};

// A work item, as a thread block keeps it in shared memory.
template <int kBlockRows>
struct Assignment {
  WorkItem item;
  int seen[kBlockRows];
};

}  // namespace samebits::gpu::attention
