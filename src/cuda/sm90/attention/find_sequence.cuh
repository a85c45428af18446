#pragma once

#include "core/attention_problem.h"
#include "cuda/sm90/warp.cuh"

namespace samebits::gpu::attention {

// The last packed sequence for which starts(index) is at most `value`. The whole warp calls this.
// Each step waits for memory, so it tries 32 sequences at once.
template <class Starts>
SAMEBITS_DEVICE int find_sequence(const AttentionProblem& p, int value, Starts starts) {
  int first = 0;
  for (int count = p.sequences(); count > 1;) {
    const int step = ceil_div(count, 32);
    const int own = lane() * step;
    const bool has_started = own == 0 || (own < count && starts(first + own) <= value);
    const int skipped = (31 - __clz(static_cast<int>(__ballot_sync(~0U, has_started)))) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return first;
}

}  // namespace samebits::gpu::attention
