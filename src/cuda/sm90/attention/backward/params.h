// What the host tells the main kernels of attention's backward pass on Hopper.
#pragma once

#include "cuda/attention/backward/work.h"
#include "cuda/sm90/attention/params.h"

namespace samebits::gpu::attention::backward {

// A thread block holds a tile of keys, or as many rows of queries. Unlike the forward pass's, its
// consumers need more than a third of the registers.
inline constexpr int kBlockRows = kTileKeys;
inline constexpr int kConsumers = kBlockRows / kConsumerRows;
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
inline constexpr int kWidestHead = 128;

struct Params : Work {
  KeyMaps maps;
  CUtensorMap vector_map;
};

Kernel main_kernel(const AttentionProblem& problem, Side side);

}  // namespace samebits::gpu::attention::backward
