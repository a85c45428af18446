// The sizes that Hopper's wgmma and TMA fix, for host and device code.
#pragma once

#include "cuda/common/shapes.h"

namespace samebits::gpu {

// A consumer warpgroup computes 64 rows of a tile, and each of its warps 16.
inline constexpr int kConsumerRows = 64;
inline constexpr int kConsumerWarps = kConsumerRows / kWarpRows;
inline constexpr int kWarpgroupThreads = 128;
// A block of K is four steps of a chain, and one 128-byte row of the swizzled layout.
inline constexpr int kBlockSteps = 4;
inline constexpr int kBlockRowBytes = 128;

}  // namespace samebits::gpu
