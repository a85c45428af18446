#pragma once

#include "core/attention_problem.h"
#include "cuda/common/warp.cuh"

namespace samebits::gpu::attention {

// The last of `count` indices for which starts(index), which rises, is at most `value`; or 0. The
// whole warp calls this. Each step waits for memory, so it tries 32 at once.
template <class Starts>
SAMEBITS_DEVICE int last_started(int count, int value, Starts starts) {
  int first = 0;
  while (count > 1) {
    const int step = ceil_div(count, 32);
    const int own = lane() * step;
    const bool has_started = own == 0 || (own < count && starts(first + own) <= value);
    const int skipped = (31 - __clz(static_cast<int>(__ballot_sync(~0U, has_started)))) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return first;
}

// That of a token, counted over all sequences.
SAMEBITS_DEVICE Sequence sequence_of_token(const AttentionProblem& p, int token) {
  const auto starts = [&](int index) { return p.first_query_of(index); };
  return p.sequence(p.is_packed() ? last_started(p.sequences(), token, starts) : token / p.queries);
}

// Whether no packed sequence has more than one query. The whole block calls this.
SAMEBITS_DEVICE bool has_single_queries(const AttentionProblem& p) {
  bool holds = true;
  for (int index = threadIdx.x; index < p.batch; index += blockDim.x) {
    holds &= p.first_query_of(index + 1) - p.first_query_of(index) <= 1;
  }
  return __syncthreads_and(holds);
}

}  // namespace samebits::gpu::attention
