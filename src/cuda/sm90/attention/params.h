// What the host tells the attention kernels.
#pragma once

#include <cuda.h>

#include <cstddef>

#include "arith/attention.h"
#include "core/attention_problem.h"
#include "cuda/sm90/shapes.h"

namespace samebits::gpu::attention {

using arith::kSegmentKeys;
using arith::kSegmentTiles;
using arith::kTileKeys;

inline constexpr int kConsumers = 3;
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
// A thread block takes this many rows of queries at a time; see AttentionProblem::query.
inline constexpr int kBlockRows = kConsumers * kConsumerRows;
// In shared memory a tile is panels of this many columns, each with swizzled rows of 128 bytes.
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelBytes = kTileKeys * kPanelColumns * 2;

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
  float* values;  // a head's worth for each segment of each query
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

struct KeyMaps {
  CUtensorMap k;
  CUtensorMap v;
  int run_keys;  // the rows of their boxes, a power of two; or 0 if there are no maps
};

struct Params {
  KeyMaps maps;
  AttentionProblem problem;
  int consumers;
  // A work item is a block of rows, a head of keys, and every `splits`th segment.
  int items_per_split;
  int splits;
  // If there is one, it starts at 0 and deals out the work items after each thread block's first.
  int* counter;
  Partials partials;    // used with more than one split
  bool follows_decode;  // which has done the work, unless a sequence has several queries
};

// Packed sequences number their blocks of rows from here. That leaves a few gaps, but needs no sum
// over the sequences before.
SAMEBITS_HD int first_block_of(const AttentionProblem& p, int sequence, int first_query) {
  return first_query * p.group / kBlockRows + sequence;
}

}  // namespace samebits::gpu::attention
