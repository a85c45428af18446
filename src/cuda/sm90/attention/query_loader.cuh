// Gathers one consumer's rows of a work item's queries.
#pragma once

#include "cuda/sm90/attention/shared.cuh"

namespace samebits::gpu::attention {

// A whole warp calls this. The rows are free only just before they are needed again, so the new
// ones come to L2 first.
template <class Config, int kHeadSize>
SAMEBITS_DEVICE void load_queries(const AttentionProblem& p, Shared<kHeadSize>& shared,
                                  unsigned entry, int consumer) {
  using T = typename Config::Element;
  auto& assignment = shared.assignment(entry);
  const WorkItem& item = assignment.item;
  const int first = consumer * kConsumerRows;
  const int end = min(item.rows, first + kConsumerRows);
  const T* vectors[kConsumerRows / 32];
#pragma unroll
  for (int i = 0; i < kConsumerRows / 32; ++i) {
    const int row = first + 32 * i + lane();
    vectors[i] =
        p.query<const T>(p.q, item.sequence, item.head, item.first_row + min(row, end - 1));
#pragma unroll
    for (int column = 0; column < kHeadSize; column += kPanelColumns) {
      if (column >= Config::head_size(p)) break;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(vectors[i] + column * p.q.stride));
    }
    assignment.seen[row] = item.seen(p, row);
  }
  Ring<1>& ring = shared.q_rings[consumer];
  ring.sleep_until_empty(entry);
  gather<T>(shared.q, first, end, p.q.stride, Config::head_size(p),
            [&](int row) { return row < first + 32 ? vectors[0] : vectors[1]; });
  expect_async_copies(ring.full(entry));
  ring.publish(entry);
}

}  // namespace samebits::gpu::attention
