// The host's side of the decode kernel.
#pragma once

#include "cuda/common/runtime.h"
#include "cuda/sm90/attention/params.h"

namespace samebits::gpu::attention::decode {

// Whether there are no more tokens than sequences, with few enough heads in a group.
bool suits_shapes(const AttentionProblem& problem);
// Whether its strides and alignment also let the kernel load it.
bool suits_layout(const AttentionProblem& problem);
// Whether only the device can tell that each sequence has at most one query.
inline bool may_decline(const AttentionProblem& p) { return p.is_packed() && p.queries > 1; }

// The partials have `room` for that many segments of all heads.
void launch(const Gpu& gpu, const AttentionProblem& problem, const Partials& partials, int room,
            int* counter, Stream stream);

}  // namespace samebits::gpu::attention::decode
