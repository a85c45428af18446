// What the launchers of attention's kernels share.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/sm90/attention/params.h"

namespace samebits::gpu::attention {

void require_hopper(const Gpu& gpu);

KeyMaps map_keys(const AttentionProblem& problem, int longest_run = kTileKeys);

}  // namespace samebits::gpu::attention
