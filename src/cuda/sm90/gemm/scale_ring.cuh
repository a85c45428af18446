// A quantized product's scales, on their way through shared memory.
//
// TMA cannot address them, so the warp that fills a stage also copies its scales, and the stage's
// barrier waits for those copies too. Each row's copy takes a cycle of shared memory from wgmma,
// whatever its size, so where it can it brings the next few stages' scales as well.
//
// There are more slots than the stages need: a producer copies while it still waits for its stage,
// and a chain reads a slot after it has given back the stage.
#pragma once

#include <cute/arch/util.hpp>
#include <functional>

#include "cuda/common/warp.cuh"
#include "cuda/sm90/gemm/schedule.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace samebits::gpu {

// A producer's or a consumer's place in the rings. It counts blocks of K.
template <class Config>
class ScaleSlot {
 public:
  SAMEBITS_DEVICE ScaleSlot(const SharedLayout& layout, std::byte* shared, int row)
      : layout_(layout),
        row_(shared + layout.row_scale_offset + row * layout.row_scale_bytes),
        columns_(shared + layout.column_scale_offset) {}

  // For a consumer. If its warp's rows are past the edge, it reads another's.
  SAMEBITS_DEVICE static ScaleSlot of_warp(const SharedLayout& layout, std::byte* shared,
                                           int warp) {
    const int first = warp * kWarpRows < layout.x_rows ? warp * kWarpRows : 0;
    return {layout, shared, first + pair_row(0)};
  }

  // These are in the slot of the block that is `ahead` of this one, by less than a lap.
  template <class T>
  SAMEBITS_DEVICE T* of_row(int rows_on, int ahead = 0) const {
    return reinterpret_cast<T*>(row_ + rows_on * layout_.row_scale_bytes) + slot(ahead);
  }
  SAMEBITS_DEVICE float* of_columns(int ahead) const {
    return reinterpret_cast<float*>(columns_ + slot(ahead) * layout_.column_scale_bytes);
  }

  SAMEBITS_DEVICE int block_within_slot() const { return block_ % kBlocksInSlot; }
  SAMEBITS_DEVICE void advance(int blocks) { block_ = wrapped(blocks); }

 private:
  static constexpr unsigned kBlocksInSlot = 128 / Config::kBlockK;

  SAMEBITS_DEVICE unsigned wrapped(int ahead) const {
    const unsigned block = block_ + ahead;
    return ahead == 0 ? block : min(block, block - layout_.scale_slots * kBlocksInSlot);
  }
  SAMEBITS_DEVICE unsigned slot(int ahead) const { return wrapped(ahead) / kBlocksInSlot; }

  const SharedLayout& layout_;
  std::byte* row_;
  std::byte* columns_;
  unsigned block_ = 0;
};

template <class Config>
class ScaleLoader {
 public:
  SAMEBITS_DEVICE ScaleLoader(const typename Config::Params& params,
                              const typename Config::Schedule& schedule, std::byte* shared)
      : p_(params), first_shard_(schedule.first_shard()), slot_(params.shared, shared, lane()) {}

  // For a whole warp. Returns whether the turn has any to copy.
  SAMEBITS_DEVICE bool load(const typename Config::Cursor& cursor) const {
    const int first = cursor.stage * Config::kDepth;
    const unsigned of_all = (first_shard_ + cursor.shard) * p_.blocks_per_shard + first;
    if (Config::kFormat == OperandFormat::kMxfp8Rows) {
      if (first % 2 != 0) return false;  // a word is for two blocks
      load(cursor.tile, 0, of_all / 2);
    } else if (p_.scaling == Scaling::kAtEnd) {
      if (cursor.stage + 1 < p_.stages_per_shard) return false;
      load(cursor.tile, Config::kDepth - 1, 0);
    } else {
#pragma unroll
      for (int block = 0; block < Config::kDepth; ++block) {
        if (first + block < p_.blocks_per_shard) load(cursor.tile, block, of_all + block);
      }
    }
    return true;
  }

  SAMEBITS_DEVICE void skip(int stages) { slot_.advance(stages * Config::kDepth); }

 private:
  // Copies kBytes from a group of `count` rows' scales, for rows from `first` on that are `step`
  // apart. A row past the edge gets the last one's. This lane's go to place(how many are done).
  template <int kMost, int kBytes = 4, class Place, class Source = std::identity>
  SAMEBITS_DEVICE static void copy(Place place, int count, const TileScales& scales, unsigned group,
                                   int first, int step, int rows, Source source = {}) {
    const std::byte* from = scales.data + std::int64_t{group} * scales.group_stride;
#pragma unroll
    for (int done = 0; done < kMost; done += 32) {
      const int i = done + lane();
      const int row = source(lesser(first + i * step, rows - 1));
      const std::byte* word = from + std::int64_t{row >> scales.row_shift} * scales.row_stride;
      if (i >= count) continue;
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(
                       cute::cast_smem_ptr_to_uint(place(done))),
                   "l"(word), "n"(kBytes));
    }
  }

  template <int kScales>
  SAMEBITS_DEVICE void load_rows(const Tile& tile, int block, unsigned group) const {
    copy<kMaxConsumers * kConsumerRows, kScales * 4>(
        [&](int done) { return slot_.template of_row<std::uint32_t>(done, block); },
        p_.shared.x_rows, p_.x_scales, group, tile.row, 1, Config::Schedule::end_row(p_, tile),
        [&](int row) { return Config::Schedule::row_of_scales(p_, row); });
  }

  SAMEBITS_DEVICE void load(const Tile& tile, int block, unsigned group) const {
    constexpr int kWidth = Config::kWidth;
    if (!p_.copies_scales_at_once) {
      load_rows<1>(tile, block, group);
    } else if (group % kScalesAtOnce == 0) {
      load_rows<kScalesAtOnce>(tile, block, group);
    }
    if (Config::kFormat != OperandFormat::kFp8) return;
    float* columns = slot_.of_columns(block);
    const TileScales& of_w = Config::Schedule::w_scales(p_, tile);
    if (p_.scaling == Scaling::kByPanel) {
      constexpr int kPanel = panel_columns(kWidth);
      copy<kWidth / kPanel>([&](int) { return columns + lane(); }, kWidth / kPanel, of_w, group,
                            tile.column, kPanel, p_.n);
    } else {
      // Of each 16 words, those that one consumer thread wants come to lie side by side.
      const int own = (lane() & 17) | (lane() & 6) << 1 | (lane() & 8) >> 2;
      copy<kWidth>([&](int done) { return columns + done + own; }, kWidth, of_w, group, tile.column,
                   1, p_.n);
    }
  }

  const typename Config::Params& p_;
  int first_shard_;
  ScaleSlot<Config> slot_;
};

}  // namespace samebits::gpu
