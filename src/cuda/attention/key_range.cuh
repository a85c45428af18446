// Which tiles of keys a block of query rows visits, and which of those need a mask.
#pragma once

#include "arith/pairs.cuh"
#include "cuda/attention/work.h"

namespace samebits::gpu::attention {

// Its tiles are those of every Work::splits-th segment, and are numbered from the start of the
// first.
struct KeyRange {
  int split;
  KeySpan seen_by_all;  // which may end before it begins
  KeySpan seen_by_any;
  int origin;  // the first key of tile 0
  int first_tile;
  int end_tile;
  // Those that every row sees whole.
  int first_unmasked;
  int end_unmasked;

  // Fills in the rest from `split`, and from how far the rows see at least and at most.
  SAMEBITS_DEVICE void count_tiles(const Work& work, const Sequence& s, int least, int most) {
    if (most <= 0) {
      // Rows that see nothing still have results, and get them from one tile that is all hidden.
      end_tile = work.splits == 1 ? 1 : 0;
      return;
    }
    seen_by_all = {work.problem.span(s, most).first, least};
    seen_by_any = {work.problem.span(s, least).first, most};
    const int start = seen_by_any.first & -kSegmentKeys;
    origin = start + split * kSegmentKeys;
    first_tile = own_tiles(work, (seen_by_any.first - start) / kTileKeys);
    end_tile = own_tiles(work, ceil_div(most - start, kTileKeys));
    first_unmasked = own_tiles(work, ceil_div(seen_by_all.first - start, kTileKeys));
    end_unmasked = own_tiles(work, max(least - start, 0) / kTileKeys);
  }

  SAMEBITS_DEVICE int tiles() const { return end_tile - first_tile; }

  SAMEBITS_DEVICE int first_key(const Work& work, int tile) const {
    const int within = tile & (kSegmentTiles - 1);
    return origin + ((tile - within) * work.splits + within) * kTileKeys;
  }

  SAMEBITS_DEVICE bool needs_mask(int tile) const {
    return tile < first_unmasked || tile >= end_unmasked;
  }

 private:
  // Of the first `count` from the start of the first split's.
  SAMEBITS_DEVICE int own_tiles(const Work& work, int count) const {
    const int round = work.splits * kSegmentTiles;
    return count / round * kSegmentTiles +
           min(max(count % round - split * kSegmentTiles, 0), kSegmentTiles);
  }
};

}  // namespace samebits::gpu::attention
