// The host's side of Hopper's main attention kernel, and the tensor maps that the others share.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/sm90/attention/params.h"

namespace samebits::gpu::attention {

KeyMaps map_keys(const AttentionProblem& problem, int longest_run = kTileKeys);

// It clears the counter, unless it follows the decode kernel, which has.
void launch_main(const Gpu& gpu, const Work& work, int blocks, int* counter, bool follows_decode,
                 Stream stream);

}  // namespace samebits::gpu::attention
