// The warp that finds a thread block's work items, tells the others of them, and loads their
// queries.
#pragma once

#include "cuda/sm90/attention/shared.cuh"

namespace samebits::gpu::attention {

template <class Config>
class Scheduler {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;

 public:
  SAMEBITS_DEVICE Scheduler(const Params& params, Shared<kHeadSize>& shared)
      : params_(params), shared_(shared) {}

  SAMEBITS_DEVICE void run() {
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();
    int splits = params_.splits;
    bool has_counted_splits = splits == 1;
    unsigned entry = 0;
    for (int index = blockIdx.x;; index = next(index)) {
      const WorkItem item = WorkItem::number(params_, index, splits);
      if (item.keys.tiles == 0 && !item.is_last()) {
        if (!has_counted_splits) splits = count_splits();
        has_counted_splits = true;
        continue;
      }
      shared_.item_ring.sleep_until_empty(entry);
      Assignment& assignment = shared_.assignment(entry);
      if (lane() == 0) assignment.item = item;
      shared_.item_ring.publish(entry);
      load_queries(assignment, entry++);
      if (assignment.item.is_last()) return;
    }
  }

 private:
  // Those that some row is long enough for. A cache may have room for far more.
  SAMEBITS_DEVICE int count_splits() const {
    int longest = 0;
#pragma unroll 1
    for (int row = lane(); row < params_.problem.batch; row += 32) {
      longest = max(longest, params_.problem.sequence(row).keys);
    }
    return min(ceil_div(__reduce_max_sync(~0U, longest), kSegmentKeys), params_.splits);
  }

  SAMEBITS_DEVICE int next(int index) const {
    if (params_.counter != nullptr && lane() == 0) index = atomicAdd(params_.counter, 1);
    return uniform(index) + gridDim.x;
  }

  // A consumer's half of q is free only just before it is needed again, so it comes to L2 first.
  SAMEBITS_DEVICE void load_queries(Assignment& assignment, unsigned entry) {
    const AttentionProblem& p = params_.problem;
    const WorkItem& item = assignment.item;
    const auto vector = [&](int row) {
      return p.query<const T>(p.q, item.sequence, item.head, item.first_row + row);
    };
#pragma unroll 1
    for (int row = lane(); row < item.rows; row += 32) {
      for (int column = 0; column < kHeadSize; column += kPanelColumns) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(vector(row) + column * p.q.stride));
      }
      assignment.seen[row] = item.seen(p, row);
    }
#pragma unroll 1
    for (int half = 0; half < params_.consumers; ++half) {
      const int first = half * kConsumerRows;
      const int end = min(item.rows, first + kConsumerRows);
      const T* vectors[] = {vector(min(first + lane(), end - 1)),
                            vector(min(first + 32 + lane(), end - 1))};
      Ring<1>& ring = shared_.q_rings[half];
      ring.sleep_until_empty(entry);
      gather<T>(shared_.q, first, end, p.q.stride,
                [&](int row) { return row < first + 32 ? vectors[0] : vectors[1]; });
      expect_async_copies(ring.full(entry));
      ring.publish(entry);
    }
  }

  const Params& params_;
  Shared<kHeadSize>& shared_;
};

}  // namespace samebits::gpu::attention
