// A work item's tiles of k and v, on their way through shared memory a panel at a time. That is a
// whole tile, which saves barriers, but for the widest heads, whose tiles would not fit.
#pragma once

#include "cuda/attention/copies.cuh"
#include "cuda/attention/spoiled_keys.cuh"
#include "cuda/attention/work_item.cuh"

namespace samebits::gpu::attention::portable {

// The whole block calls each function. A tile's panels are those of k, and then those of v.
template <class Config, int kThreads>
class PanelRing {
  using T = typename Config::Element;
  static constexpr int kRowsAtOnce = kThreads / kRowThreads;
  static constexpr int kCopies = kTileKeys / kRowsAtOnce;

 public:
  static constexpr int kWidth = Config::kHeadSize == 128 ? 128 : kPanelColumns;
  using Panel = Tile<kWidth>;
  static constexpr int kPanels = Config::kHeadSize / kWidth;  // of each
  static constexpr int kSlots = kWidth == kPanelColumns ? 3 : 2;

  // All but the slots are for two tiles in turn.
  struct Memory {
    Panel slots[kSlots];
    const T* vectors[2][2][kTileKeys];              // of k and of v
    alignas(8) bool is_slow[2][2][kTileKeys / 32];  // whether cp.async cannot take one of those
    SpoiledKeys spoiled[2];
  };

  // A panel that has come, and this thread's share of copying a later one. That is left to the
  // caller, to spread among its products.
  struct Arrival {
    Panel& panel;
    std::byte* to;
    const T* const* vectors;
    int column;
    bool is_direct;  // or else nothing is left to copy
    int head_size;

    // The parts are started in their order.
    template <int kParts>
    SAMEBITS_DEVICE void start_copies(int part) const {
#pragma unroll
      for (int i = part * kCopies / kParts; i < (part + 1) * kCopies / kParts; ++i) {
        const T* from = vectors[i * kRowsAtOnce] + column;
#pragma unroll
        for (int j = 0; j < Panel::kPanels; ++j) {
          start_copy_if(is_direct, to + i * kRowsAtOnce * kPanelRowBytes + j * Panel::kPanelBytes,
                        from + j * kPanelColumns, column + j * kPanelColumns < head_size);
        }
      }
      if (part == kParts - 1) commit_copies();
    }
  };

  // The first panels follow whatever copies this thread has started.
  SAMEBITS_DEVICE PanelRing(const Work& work, const WorkItem& item, Memory& memory, int end_tile)
      : work_(work),
        item_(item),
        memory_(memory),
        end_tile_(end_tile),
        end_of_even_tiles_(
            work.problem.table.exists() || work.splits > 1 ? 0 : item.keys.end_unmasked) {
    const int first = item.keys.first_tile;
    if (threadIdx.x < 2) memory.spoiled[threadIdx.x] = {};
    look_up(first + 1);
    look_up(first);
    __syncthreads();
#pragma unroll
    for (int panel = 0; panel < kSlots - 1; ++panel) {
      prepare(first, panel, panel).template start_copies<1>(0);
    }
  }

  // Waits for the next panel, which is this one. The one before it is then given up.
  SAMEBITS_DEVICE Arrival next(int tile, int panel, bool needs_mask) {
    wait_for_copies<kSlots - 2>();
    if (panel >= kPanels && unlikely(needs_mask)) clean(memory_.slots[slot_], tile);
    meet();
    if (panel == 0 && threadIdx.x == 0) memory_.spoiled[(tile + 1) & 1] = {};
    // The tile's last copy has been started before the barrier, by every thread.
    if (panel == 2 * kPanels - 1) {
      !needs_mask&& tile + 2 < end_of_even_tiles_ ? move_on(tile) : look_up(tile + 2);
    }
    const int ahead = panel + kSlots - 1;
    const Arrival arrival = prepare(tile + ahead / (2 * kPanels), ahead % (2 * kPanels),
                                    slot_ == 0 ? kSlots - 1 : slot_ - 1);
    slot_ = slot_ == kSlots - 1 ? 0 : slot_ + 1;
    return arrival;
  }

  // Of the tile whose last panel has come.
  SAMEBITS_DEVICE const SpoiledKeys& spoiled(int tile) const { return memory_.spoiled[tile & 1]; }

 private:
  static_assert((kThreads == kTileKeys || kThreads == 2 * kTileKeys) && kSlots - 1 <= 2);

  SAMEBITS_DEVICE static int row(int copy) {
    return threadIdx.x / kRowThreads + copy * kRowsAtOnce;
  }
  // Copy kCopies is the first row again, in a wide panel's second half.
  SAMEBITS_DEVICE static std::byte* chunk(Panel& panel, int copy) {
    return panel.chunk(row(0), threadIdx.x % kRowThreads) + copy * kRowsAtOnce * kPanelRowBytes;
  }

  // A key that no row sees is stood in for by the nearest that one does.
  SAMEBITS_DEVICE void look_up(int tile) {
    if (tile >= end_tile_) return;
    const AttentionProblem& p = work_.problem;
    const KeySpan present = item_.keys.seen_by_any;
    const int own = threadIdx.x % kTileKeys;
    const int key =
        min(max(item_.keys.first_key(work_, tile) + own, present.first), present.end - 1);
    for_own_matrices([&](int matrix, const Heads<const void>& of) {
      const T* vector = p.key<T>(of, item_.sequence, item_.head, key);
      memory_.vectors[tile & 1][matrix][own] = vector;
      const bool is_slow = __any_sync(~0U, !is_direct(vector, of.stride));
      if (lane() == 0) memory_.is_slow[tile & 1][matrix][own / 32] = is_slow;
    });
  }

  // The quick way from a tile's vectors to those of the next but one.
  SAMEBITS_DEVICE void move_on(int tile) {
    for_own_matrices([&](int matrix, const Heads<const void>& of) {
      memory_.vectors[tile & 1][matrix][threadIdx.x % kTileKeys] += 2 * kTileKeys * of.token_stride;
    });
  }

  template <class Visit>
  SAMEBITS_DEVICE void for_own_matrices(Visit visit) const {
#pragma unroll
    for (int done = 0; done < 2; done += kThreads / kTileKeys) {
      const int matrix = kThreads == kTileKeys ? done : threadIdx.x / kTileKeys;
      visit(matrix, matrix == 0 ? work_.problem.k : work_.problem.v);
    }
  }

  // For that panel to go to `slot`. What cp.async cannot take is copied now.
  SAMEBITS_DEVICE Arrival prepare(int tile, int panel, int slot) {
    const AttentionProblem& p = work_.problem;
    if (panel == 0) {
      is_slow_ = tile < end_tile_ &&
                 *reinterpret_cast<const std::uint64_t*>(memory_.is_slow[tile & 1]) != 0;
    }
    Panel& to = memory_.slots[slot];
    const T* const* vectors = memory_.vectors[tile & 1][panel / kPanels];
    const int column = panel % kPanels * kWidth + threadIdx.x % kRowThreads * Pack<T>::kSize;
    if (unlikely(is_slow_)) {
      const std::int64_t stride = panel < kPanels ? p.k.stride : p.v.stride;
#pragma unroll 1
      for (int i = 0; i < Panel::kPanels * kCopies; ++i) {
        copy_values(chunk(to, i), vectors[row(i % kCopies)], column + i / kCopies * kPanelColumns,
                    stride, p.head_size);
      }
    }
    return {memory_.slots[slot_],          chunk(to, 0), vectors + row(0), column,
            tile < end_tile_ && !is_slow_, p.head_size};
  }

  // A thread may read what it has copied itself without a barrier.
  SAMEBITS_DEVICE void clean(Panel& panel, int tile) {
#pragma unroll 1
    for (int i = 0; i < Panel::kPanels * kCopies; ++i) {
      set_aside_non_finite<T>(chunk(panel, i), row(i % kCopies), memory_.spoiled[tile & 1]);
    }
  }

  const Work& work_;
  const WorkItem& item_;
  Memory& memory_;
  int end_tile_;
  int end_of_even_tiles_;  // whose keys lie evenly spaced, if they need no mask
  int slot_ = 0;
  bool is_slow_ = false;  // of the tile that is being copied
};

}  // namespace samebits::gpu::attention::portable
