#include "cuda/sm90/attention/decode/launch.h"

#include <algorithm>

#include "cuda/sm90/attention/decode/params.h"
#include "cuda/sm90/attention/launch.h"

namespace samebits::gpu::attention::decode {

bool suits_shapes(const AttentionProblem& p) {
  return p.tokens() <= p.batch && p.group <= kLargestGroup;
}

bool suits_layout(const AttentionProblem& p) {
  return has_aligned_vectors(p.q, 2) && has_aligned_vectors(p.k, 8) && has_aligned_vectors(p.v, 8);
}

void launch(const Gpu& gpu, const AttentionProblem& p, const Partials& partials, int room,
            int* counter, Stream stream) {
  const std::int64_t most_items = std::int64_t{std::max(p.tokens(), room)} * p.kv_heads;
  const int resident = blocks_per_multiprocessor(padded_head_size(p)) * gpu.multiprocessors;
  const auto [function, shared_bytes] = kernel(p);
  launch_kernel(gpu, "attention",
                {.kernel = function,
                 .blocks = std::min<std::int64_t>(most_items, resident),
                 .threads = kWarps * 32,
                 .shared_bytes = shared_bytes,
                 .overlaps_previous = true},
                stream, Params{map_keys(p, kWarpKeys), p, partials, room, may_decline(p), counter});
}

}  // namespace samebits::gpu::attention::decode
