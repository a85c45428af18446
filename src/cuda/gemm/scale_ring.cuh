// A quantized product's scales, on their way through shared memory.
//
// TMA cannot address them, so the producer warps copy them a word at a time, and the barrier of the
// stage waits for those copies too. Each block of K has a slot. There are more slots than the
// stages have blocks: a producer copies a whole batch while it still waits for its stage to be
// empty, and a chain reads a slot after it has given back the stage.
#pragma once

#include <cute/arch/util.hpp>

#include "cuda/gemm/schedule.cuh"

namespace samebits::gpu {

// A producer's or a consumer's place in the ring.
class ScaleSlot {
 public:
  SAMEBITS_DEVICE ScaleSlot(const SharedLayout& layout, const std::byte* shared)
      : layout_(layout), first_(shared + layout.scale_offset) {}

  // The rows' words in the slot that is `ahead` of this one, by less than a lap.
  template <class T>
  SAMEBITS_DEVICE const T* at(int ahead = 0) const {
    return reinterpret_cast<const T*>(first_ + wrapped(ahead));
  }

  SAMEBITS_DEVICE void advance(int blocks = 1) { offset_ = wrapped(blocks); }

 private:
  SAMEBITS_DEVICE int wrapped(int ahead) const {
    const int offset = offset_ + ahead * layout_.slot_bytes;
    return ahead != 0 && offset >= layout_.scale_bytes ? offset - layout_.scale_bytes : offset;
  }

  const SharedLayout& layout_;
  const std::byte* first_;
  int offset_ = 0;
};

template <class Config>
class ScaleLoader {
 public:
  SAMEBITS_DEVICE ScaleLoader(const WgmmaParams& params, const Schedule& schedule,
                              const std::byte* shared)
      : p_(params), first_shard_(schedule.first_shard()), slot_(params.shared, shared) {}

  // For a whole warp. Returns whether the turn has any to copy.
  SAMEBITS_DEVICE bool load(const Turn& turn) const {
    const Tile& tile = turn.tile;
    if (at_end() ? turn.stage + 1 < p_.stages_per_shard
                 : turn.stage % (kScaleBatch / Config::kDepth) != 0) {
      return false;
    }
    const int lane = threadIdx.x % 32;
    // Scales that do not change along K go to the slot of the shard's last block.
    const int ahead = at_end() ? Config::kDepth - 1 : lane % kScaleBatch;
    const int block = turn.stage * Config::kDepth + ahead;
    if (at_end() ? lane % kScaleBatch == 0 : block < p_.blocks_per_shard) {
      const unsigned group = ((first_shard_ + turn.shard) * p_.blocks_per_shard + block) /
                             unsigned{kGroupColumns / Config::kBlockK};
      const std::uint32_t slot = cute::cast_smem_ptr_to_uint(slot_.at<std::byte>(ahead));
      // Of each 16 words, those that one consumer thread wants come to lie side by side.
      const int own = lane / kScaleBatch;
      const Words rows(p_.x_scales, group, p_.m);
#pragma unroll 1
      for (int first = 0; first < p_.shared.x_rows; first += kConsumerRows) {
#pragma unroll
        for (int i = 0; i < kConsumerRows; i += 8) {
          if (first + i < p_.shared.x_rows)
            rows.copy(slot, first + i / 16 * 16 + own * 2 + i / 8 % 2, tile.row + first + i + own);
        }
      }
      if constexpr (Config::kFeed == Feed::kFp8) {
        load_columns(slot - column_words(Config::kWidth, p_.scaling) * 4,
                     Words(p_.w_scales, group, p_.n), tile.column, own);
      }
    }
    return true;
  }

  SAMEBITS_DEVICE void skip(int stages) { slot_.advance(stages * Config::kDepth); }

 private:
  static_assert(32 / kScaleBatch == 8, "a warp copies for eight rows at a time");

  // One group's scales.
  class Words {
   public:
    SAMEBITS_DEVICE Words(const TileScales& scales, unsigned group, int rows)
        : first_(scales.data + std::int64_t{group} * scales.group_stride),
          stride_(scales.row_stride),
          shift_(scales.row_shift),
          last_(rows - 1) {}

    // A row past the edge gets the last one's.
    SAMEBITS_DEVICE void copy(std::uint32_t to, int index, int row) const {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to + index * 4),
                   "l"(first_ + std::int64_t{lesser(row, last_) >> shift_} * stride_));
    }

   private:
    const std::byte* first_;
    int stride_;
    int shift_;
    int last_;
  };

  SAMEBITS_DEVICE bool at_end() const {
    return Config::kFeed == Feed::kFp8 && p_.scaling == Scaling::kAtEnd;
  }

  SAMEBITS_DEVICE void load_columns(std::uint32_t to, const Words& columns, int first,
                                    int own) const {
    if (p_.scaling == Scaling::kByPanel) {
      constexpr int kPanel = panel_columns(Config::kWidth);
#pragma unroll
      for (int i = 0; i < Config::kWidth / kPanel; i += 8) {
        if (i + own < Config::kWidth / kPanel)
          columns.copy(to, i + own, first + (i + own) * kPanel);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Config::kWidth; i += 8) {
        columns.copy(to, i / 16 * 16 + own / 2 * 4 + i / 8 % 2 * 2 + own % 2, first + i + own);
      }
    }
  }

  const WgmmaParams& p_;
  int first_shard_;
  ScaleSlot slot_;
};

}  // namespace samebits::gpu
