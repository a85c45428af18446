// The tiles of a grouped product; see DenseSchedule. They follow from offsets that an earlier
// kernel may still be writing, so every warp waits for that kernel before it starts.
#pragma once

#include "cuda/common/groups.cuh"
#include "cuda/sm90/gemm/schedule.cuh"
#include "cuda/sm90/grouped/params.h"

namespace samebits::gpu {

// For groups that divide M. The tiles of each follow those of the last, and one with no rows has
// none. So a block may have no tile at all.
template <bool kGates>
class RowGroupSchedule : public DenseSchedule {
 public:
  class Iterator {
   public:
    SAMEBITS_DEVICE explicit Iterator(const RowGroupSchedule& schedule) : schedule_(&schedule) {
      seek();
    }
    SAMEBITS_DEVICE Tile operator*() const {
      return exists() ? schedule_->locate(walk_, index_ - walk_.first_tile) : Tile{};
    }
    SAMEBITS_DEVICE void operator++() {
      index_ += gridDim.x;
      seek();
    }
    SAMEBITS_DEVICE bool operator!=(std::nullptr_t) const { return exists(); }
    SAMEBITS_DEVICE bool exists() const { return walk_.group < schedule_->p_.groups.count; }

   private:
    SAMEBITS_DEVICE void seek() {
      walk_.seek(schedule_->p_.groups, index_, schedule_->height(), schedule_->p_.tiling.across);
    }

    const RowGroupSchedule* schedule_;
    unsigned index_ = blockIdx.x;
    GroupWalk walk_;
  };

  SAMEBITS_DEVICE RowGroupSchedule(const GroupedParams& params, int width)
      : DenseSchedule(params, width), p_(params), columns_(kGates ? width / 2 : width) {
    cudaGridDependencySynchronize();
  }

  SAMEBITS_DEVICE Iterator begin() const { return Iterator(*this); }
  SAMEBITS_DEVICE static std::nullptr_t end() { return nullptr; }

  SAMEBITS_DEVICE static int end_row(const WgmmaParams&, const Tile& tile) { return tile.end; }

  // A token that is out of range has zeros for values, so any scale will do.
  SAMEBITS_DEVICE static int row_of_scales(const GroupedParams& params, int row) {
    if (!params.tokens.exists()) return row;
    return static_cast<int>(lesser(greater(params.tokens.at(row), 0), params.token_count - 1));
  }

  SAMEBITS_DEVICE static TileScales w_scales(const GroupedParams& params, const Tile& tile) {
    TileScales scales = params.w_scales;
    scales.data += tile.inner * params.w_scale_bytes;
    return scales;
  }

 private:
  SAMEBITS_DEVICE unsigned height() const { return p_.shared.x_rows; }

  // `index` counts from the group's first tile.
  SAMEBITS_DEVICE Tile locate(const GroupWalk& walk, unsigned index) const {
    const Tiling& tiling = p_.tiling;
    const unsigned down = ceil_div(static_cast<unsigned>(walk.rows.size()), height());
    const auto [row, column] = in_bands(index, down, tiling.across, tiling.band);
    Tile tile{};
    tile.row = walk.rows.first + row * p_.shared.x_rows;
    tile.column = column * columns_;
    tile.inner = walk.group;
    tile.end = lesser(walk.rows.end, tile.row + p_.shared.x_rows);
    return tile;
  }

  const GroupedParams& p_;
  int columns_;  // of the output, that a tile has
};

// For groups that divide K. The tiles are those of a batch, and only their lengths differ.
class DepthGroupSchedule : public DenseSchedule {
 public:
  static constexpr int kStageDepth = 64;

  class Iterator : public DenseSchedule::Iterator {
   public:
    SAMEBITS_DEVICE Iterator(const DenseSchedule::Iterator& dense, const Groups& groups)
        : DenseSchedule::Iterator(dense), groups_(&groups) {}

    SAMEBITS_DEVICE Tile operator*() const {
      Tile tile = DenseSchedule::Iterator::operator*();
      const RowRange range = groups_->range(tile.inner);
      tile.first = uniform(range.first);
      tile.end = uniform(range.end);
      return tile;
    }

   private:
    const Groups* groups_;
  };

  SAMEBITS_DEVICE DepthGroupSchedule(const GroupedParams& params, int width)
      : DenseSchedule(params, width), groups_(params.groups) {
    cudaGridDependencySynchronize();
  }

  SAMEBITS_DEVICE Iterator begin() const { return {DenseSchedule::begin(), groups_}; }

  // A group with no rows takes one stage of zeros.
  SAMEBITS_DEVICE static int stages_per_shard(const WgmmaParams&, const Tile& tile) {
    return greater(ceil_div(tile.end - tile.first, kStageDepth), 1);
  }

 private:
  const Groups& groups_;
};

}  // namespace samebits::gpu
