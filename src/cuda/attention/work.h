// How the host divides attention's forward pass, on any GPU.
#pragma once

#include "arith/attention.h"
#include "cuda/attention/config.h"
#include "cuda/common/shapes.h"

namespace samebits::gpu::attention {

using arith::kSegmentKeys;
using arith::kSegmentTiles;
using arith::kTileKeys;

// In shared memory a tile is panels of this many columns, each with swizzled rows.
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 2 * kPanelColumns;

// How the decode kernel has cut up a token's keys.
struct alignas(16) TokenParts {
  int first;  // counted over all tokens
  int count;  // 0 if it has declined
  int seen;

  // The place in the partials of one head's first part.
  SAMEBITS_HD std::int64_t first_of(const AttentionProblem& p, int head) const {
    return std::int64_t{first} * p.heads() + head * count;
  }
};

// When segments are spread over thread blocks, each query's wait here to be merged.
struct Partials {
  float* values;  // a padded head's worth for each segment of each query
  arith::Weights* weights;
  // Each query of the main kernel has room for this many; 0 if that kernel merges its own.
  int segments;
  // The decode kernel's lie without gaps, as it says here. Null if it leaves nothing to merge.
  TokenParts* tokens;

  // For a row of a sequence's matrix of queries.
  SAMEBITS_HD std::int64_t first_of(const AttentionProblem& p, const Sequence& s, int kv_head,
                                    int row) const {
    return std::int64_t{p.query_number(s, kv_head, row)} * segments;
  }
};

// A work item is a block of rows (see AttentionProblem::query), a head of keys, and every
// `splits`th segment.
struct Work {
  AttentionProblem problem;
  int items_per_split;
  int splits;
  Partials partials;  // used with more than one split
};

// Packed sequences number their blocks of rows from here. That leaves a few gaps, but needs no sum
// over the sequences before.
SAMEBITS_HD int first_block_of(const AttentionProblem& p, int block_rows, int sequence,
                               int first_query) {
  return first_query * p.group / block_rows + sequence;
}

// It takes the problem and the partials. A warp of it merges one query's segments.
inline constexpr int kMergeWarps = 4;
const void* merge_kernel(const AttentionProblem& problem);

}  // namespace samebits::gpu::attention
