// How a kernel finds its tiles when only the device knows how many rows each expert has.
#pragma once

#include "core/grouped_problem.h"
#include "cuda/common/warp.cuh"

namespace samebits::gpu {

// Walks the tiles of one group after another. A whole warp calls it, and looks at 32 groups at
// once.
class GroupWalk {
 public:
  int group = 0;
  RowRange rows;
  unsigned first_tile = 0;  // the group's

  // Goes on to the group that has tile `index`, and says whether there is one. A group has `across`
  // tiles for each `height` of its rows.
  SAMEBITS_DEVICE bool seek(const Groups& groups, unsigned index, unsigned height,
                            unsigned across) {
    for (; group < groups.count; group += 32) {
      const RowRange own = groups.range(group + lane());
      const unsigned tiles = ceil_div(static_cast<unsigned>(own.size()), height) * across;
      const unsigned end = first_tile + sum_through_lane(tiles);
      const unsigned later = __ballot_sync(~0U, index < end);
      if (later != 0) {
        const int found = __ffs(static_cast<int>(later)) - 1;
        group += found;
        rows = of_lane(own, found);
        first_tile = __shfl_sync(~0U, end - tiles, found);
        return true;
      }
      first_tile = __shfl_sync(~0U, end, 31);
    }
    return false;
  }
};

}  // namespace samebits::gpu
