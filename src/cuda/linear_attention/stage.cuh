// What the two roles of a scan's block share: its shape, a chunk of tokens in shared memory, and
// where the block is.
#pragma once

#include "core/scan_problem.h"
#include "cuda/common/warp.cuh"
#include "cuda/linear_attention/chain_share.cuh"

namespace samebits::gpu::linear_attention {

// The warps that take the steps: one for each of a multiprocessor's schedulers.
inline constexpr int kScanWarps = 4;
// Neighbouring lanes of theirs that run the same chain.
inline constexpr int kChainLanes = 32 / kDeltaChains;
// What one of the warps that feed them takes of each chunk.
inline constexpr int kFeederTokens = 4;

template <int kColumnsOfLane, int kChunkTokens, int kResidentBlocks>
struct Shape {
  static constexpr int kLaneColumns = kColumnsOfLane;
  static constexpr int kWarpColumns = kLaneColumns * kChainLanes;
  static constexpr int kColumns = kWarpColumns * kScanWarps;
  static constexpr int kTokens = kChunkTokens;
  static constexpr int kThreads = (kScanWarps + kTokens / kFeederTokens) * 32;
  static constexpr int kBlocks = kResidentBlocks;

  static_assert(kAnchorTokens % kTokens == 0, "an anchor lies between two chunks");
};

template <class Kind, class Shape>
struct alignas(16) StagedToken {
  float inners[Kind::kInners][kLargestDeltaHead];
  float outers[Kind::kOuters][Shape::kColumns];
  arith::DeltaFactors factors;
  float results[Kind::kResults][kScanWarps][kDeltaChains][Shape::kWarpColumns];
};

// A block's columns of one sequence. Chunks are counted from the sequence's start. A reversed scan
// takes the last chunk first, and stages its last token first.
template <class Kind, class Shape>
struct Walk {
  RowRange range;
  int head;
  int first_column;

  SAMEBITS_DEVICE int chunks() const { return ceil_div(range.size(), Shape::kTokens); }

  SAMEBITS_DEVICE RowRange chunk(int step) const {
    const int index = Kind::kIsReversed ? chunks() - 1 - step : step;
    const int first = range.first + index * Shape::kTokens;
    return {first, lesser(first + Shape::kTokens, range.end)};
  }

  SAMEBITS_DEVICE static int token(RowRange chunk, int place) {
    return Kind::kIsReversed ? chunk.end - 1 - place : chunk.first + place;
  }
};

}  // namespace samebits::gpu::linear_attention
