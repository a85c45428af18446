// The warp that finds a thread block's work items, and tells the others of them.
#pragma once

#include "cuda/sm90/attention/shared.cuh"

namespace samebits::gpu::attention {

template <class Config>
class Scheduler {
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
      const WorkItem item = WorkItem::number<block_rows_for(kHeadSize)>(params_, index, splits);
      if (item.keys.tiles() == 0 && !item.is_last()) {
        if (!has_counted_splits) splits = count_splits();
        has_counted_splits = true;
        continue;
      }
      shared_.item_ring.sleep_until_empty(entry);
      if (lane() == 0) shared_.assignment(entry).item = item;
      shared_.item_ring.publish(entry++);
      if (item.is_last()) return;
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

  const Params& params_;
  Shared<kHeadSize>& shared_;
};

}  // namespace samebits::gpu::attention
