// A quantized product's scales, on their way through shared memory.
//
// TMA cannot address them, so the warp that fills a stage also copies its scales, a word at a time,
// and the stage's barrier waits for those copies too. Fetching several stages' at once would read
// fewer sectors, but that warp would then fall behind: its accesses wait for wgmma's.
//
// Each block of K has a slot. There are more slots than the stages have blocks: a producer copies
// while it still waits for its stage, and a chain reads a slot after it has given back the stage.
#pragma once

#include <cute/arch/util.hpp>

#include "cuda/sm90/gemm/schedule.cuh"

namespace samebits::gpu {

// A producer's or a consumer's place in the ring.
class ScaleSlot {
 public:
  SAMEBITS_DEVICE ScaleSlot(const SharedLayout& layout, std::byte* shared)
      : layout_(layout), first_(shared + layout.scale_offset) {}

  // The rows' words in the slot that is `ahead` of this one, by less than a lap.
  template <class T>
  SAMEBITS_DEVICE T* at(int ahead = 0) const {
    return reinterpret_cast<T*>(first_ + wrapped(ahead));
  }

  SAMEBITS_DEVICE void advance(int blocks = 1) { offset_ = wrapped(blocks); }

 private:
  SAMEBITS_DEVICE int wrapped(int ahead) const {
    const int offset = offset_ + ahead * layout_.slot_bytes;
    return ahead != 0 && offset >= layout_.scale_bytes ? offset - layout_.scale_bytes : offset;
  }

  const SharedLayout& layout_;
  std::byte* first_;
  int offset_ = 0;
};

template <class Config>
class ScaleLoader {
 public:
  SAMEBITS_DEVICE ScaleLoader(const WgmmaParams& params, const typename Config::Schedule& schedule,
                              std::byte* shared)
      : p_(params), first_shard_(schedule.first_shard()), slot_(params.shared, shared) {}

  // For a whole warp. Returns whether the turn has any to copy.
  SAMEBITS_DEVICE bool load(const typename Config::Cursor& cursor) const {
    const int first = cursor.stage * Config::kDepth;
    const unsigned of_all = (first_shard_ + cursor.shard) * p_.blocks_per_shard + first;
    if (Config::kFormat == OperandFormat::kMxfp8Rows) {
      if (first % 2 != 0) return false;  // a word is for two blocks, and goes to the first's slot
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
  // Copies `count` of a group's scales, for rows from `first` on that are `step` apart. A row past
  // the edge gets the last one's. `place` is where among each 32 words this lane's goes.
  template <int kMost>
  SAMEBITS_DEVICE static void copy(std::uint32_t* to, int place, int count,
                                   const TileScales& scales, unsigned group, int first, int step,
                                   int rows) {
    const std::byte* from = scales.data + std::int64_t{group} * scales.group_stride;
#pragma unroll
    for (int done = 0; done < kMost; done += 32) {
      const int i = done + threadIdx.x % 32;
      const std::byte* word =
          from +
          std::int64_t{lesser(first + i * step, rows - 1) >> scales.row_shift} * scales.row_stride;
      if (i >= count) continue;
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                       cute::cast_smem_ptr_to_uint(to + done + place)),
                   "l"(word));
    }
  }

  // Of each 16 words, those that one consumer thread wants come to lie side by side.
  SAMEBITS_DEVICE void load(const Tile& tile, int block, unsigned group) const {
    constexpr int kWidth = Config::kWidth;
    const int lane = threadIdx.x % 32;
    auto* slot = slot_.at<std::uint32_t>(block);
    copy<kMaxConsumers * kConsumerRows>(slot, (lane & 16) | (lane & 7) << 1 | (lane & 8) >> 3,
                                        p_.shared.x_rows, p_.x_scales, group, tile.row, 1,
                                        Config::Schedule::end_row(p_, tile));
    if (Config::kFormat != OperandFormat::kFp8) return;
    if (p_.scaling == Scaling::kByPanel) {
      constexpr int kPanel = panel_columns(kWidth);
      copy<kWidth / kPanel>(slot - column_words(kWidth, Scaling::kByPanel), lane, kWidth / kPanel,
                            p_.w_scales, group, tile.column, kPanel, p_.n);
    } else {
      copy<kWidth>(slot - kWidth, (lane & 17) | (lane & 6) << 1 | (lane & 8) >> 2, kWidth,
                   p_.w_scales, group, tile.column, 1, p_.n);
    }
  }

  const WgmmaParams& p_;
  int first_shard_;
  ScaleSlot slot_;
};

}  // namespace samebits::gpu
