// What the host tells the decode kernel.
#pragma once

#include "cuda/sm90/attention/params.h"

namespace samebits::gpu::attention::decode {

inline constexpr int kWarps = 8;
inline constexpr int kWarpKeys = kTileKeys / kWarps;  // of each tile
// One block's loads are in flight while the other looks up its next keys, if there is room for two.
SAMEBITS_HD constexpr int blocks_per_multiprocessor(int head_size) {
  return head_size <= 128 ? 2 : 1;
}
// The query heads that share a head of keys are the rows of one mma.sync.
inline constexpr int kLargestGroup = 16;

struct Params {
  KeyMaps maps;
  AttentionProblem problem;
  Partials partials;
  int room;  // in the partials, for this many segments of all heads
  // Whether the main kernel follows, to take the problem if a sequence has several queries.
  bool may_decline;
  int* counter;  // the main kernel's, which this one clears, or null
};

Kernel kernel(const AttentionProblem& problem);

}  // namespace samebits::gpu::attention::decode
