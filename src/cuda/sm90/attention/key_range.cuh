// Which tiles of keys a block of query rows visits, and which of those need a mask. The producers
// and the consumers take both from here.
#pragma once

#include "arith/pairs.cuh"
#include "cuda/sm90/attention/params.h"

namespace samebits::gpu::attention {

// Its tiles are numbered from 0, and are those of every Params::splits-th segment.
struct KeyRange {
  int split;  // the first of those segments
  // How many of the sequence's first keys every row sees, and some row sees.
  int seen_by_all;
  int seen_by_any;
  int tiles;
  int unmasked_tiles;  // the first few, which every row sees whole

  // Fills in the last two from the first three.
  SAMEBITS_DEVICE void count_tiles(const Params& params) {
    // Rows that see nothing still have results, and get them from one tile that is all hidden.
    tiles = own_tiles(params, ceil_div(max(seen_by_any, params.splits == 1 ? 1 : 0), kTileKeys));
    unmasked_tiles = own_tiles(params, max(seen_by_all, 0) / kTileKeys);
  }

  SAMEBITS_DEVICE int first_key(const Params& params, int tile) const {
    const int within = tile & (kSegmentTiles - 1);
    return ((tile - within) * params.splits + within) * kTileKeys + split * kSegmentKeys;
  }

  SAMEBITS_DEVICE bool needs_mask(int tile) const { return tile >= unmasked_tiles; }

 private:
  // Of a sequence's first `count`.
  SAMEBITS_DEVICE int own_tiles(const Params& params, int count) const {
    const int round = params.splits * kSegmentTiles;
    return count / round * kSegmentTiles +
           min(max(count % round - split * kSegmentTiles, 0), kSegmentTiles);
  }
};

}  // namespace samebits::gpu::attention
