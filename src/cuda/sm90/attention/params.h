// What the host tells Hopper's attention kernels.
#pragma once

#include <cuda.h>

#include "cuda/attention/work.h"
#include "cuda/sm90/shapes.h"

namespace samebits::gpu::attention {

static_assert(kPanelRowBytes == kBlockRowBytes);
inline constexpr int kPanelBytes = kTileKeys * kPanelRowBytes;

// As many as the registers allow.
SAMEBITS_HD constexpr int consumers_for(int head_size) { return head_size <= 128 ? 3 : 2; }
SAMEBITS_HD constexpr int block_rows_for(int head_size) {
  return consumers_for(head_size) * kConsumerRows;
}
SAMEBITS_HD constexpr int threads_for(int head_size) {
  return (consumers_for(head_size) + 1) * kWarpgroupThreads;
}

struct KeyMaps {
  CUtensorMap k;
  CUtensorMap v;
  int run_keys;  // the rows of their boxes, a power of two; or 0 if there are no maps
};

struct Params : Work {
  KeyMaps maps;
  int consumers;  // that have rows
  // If there is one, it starts at 0 and deals out the work items after each thread block's first.
  int* counter;
  bool follows_decode;  // which has done the work, unless a sequence has several queries
};

Kernel main_kernel(const AttentionProblem& problem);

// One thread of it sets Params::counter to 0.
const void* clearing_kernel();

}  // namespace samebits::gpu::attention
