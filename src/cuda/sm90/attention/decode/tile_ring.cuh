// A segment's tiles of k and v, on their way through shared memory by turns.
//
// Each warp copies a run of neighbouring keys of every tile. TMA takes a run that is whole and lies
// in one page. Any other comes by cp.async, which cannot keep as many bytes in flight.
#pragma once

#include "cuda/sm90/attention/decode/params.h"
#include "cuda/sm90/attention/tile_loads.cuh"

namespace samebits::gpu::attention::decode {

// Up to a segment of one head of a sequence.
struct Keys {
  Sequence sequence;
  int head;
  int first;        // of a tile
  KeySpan present;  // counted from there; not empty
};

// Entry 2i is tile i of k, and entry 2i + 1 that of v. Keys that are not present become zeros.
template <class Config>
class TileRing {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;

 public:
  static constexpr int kSlots = 3;

  struct Memory {
    Tile<kHeadSize> slots[kSlots];
    FullBarrier landed[kSlots];

    // The whole block calls this.
    SAMEBITS_DEVICE void initialize() {
      if (threadIdx.x < kSlots) landed[threadIdx.x].init(kWarps);
      cutlass::arch::fence_view_async_shared();
      __syncthreads();
    }
  };

  // `earlier` entries have been through it.
  SAMEBITS_DEVICE TileRing(const Params& params, Memory& memory, int warp, unsigned earlier,
                           const Keys& keys)
      : params_(params), memory_(memory), warp_(warp), earlier_(earlier), keys_(keys) {
    const AttentionProblem& p = params.problem;
    const int key = first_of_run(lane() % kSegmentTiles);
    const int nearest = min(max(key, keys.present.first), keys.present.end - 1);
    const auto [page, slot] = p.place_of(keys.sequence, keys.first + nearest);
    const bool lies_together = p.is_paged
                                   ? slot + kWarpKeys <= p.page_size && page >= 0 && page < p.pages
                                   : !p.table.exists();
    const bool has_box =
        params.maps.run_keys == kWarpKeys && keys.present.covers({key, key + kWarpKeys});
    box_token_ = has_box && lies_together ? slot : -1;
    box_outer_ = p.is_paged               ? static_cast<int>(page)
                 : p.key_offsets.exists() ? 0
                                          : keys.sequence.index;
  }

  SAMEBITS_DEVICE KeySpan present() const { return keys_.present; }
  SAMEBITS_DEVICE int entries() const { return 2 * ceil_div(keys_.present.end, kTileKeys); }

  // Whether a page that this warp was to copy is out of range.
  SAMEBITS_DEVICE bool has_lost_keys() const { return has_lost_keys_; }

  // Starts this warp's share of the first tiles on its way to L2.
  SAMEBITS_DEVICE void prefetch() const {
    if (lane() > 0 || box_token_ < 0) return;
#pragma unroll
    for (int i = 0; i < 2 * kPanels; ++i) {
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map(i / kPanels), i % kPanels * kPanelColumns,
                                             box_token_, keys_.head, box_outer_);
    }
  }

  // Starts this warp's share of the entry, if there is one. Those rows of its slot have to be free.
  SAMEBITS_DEVICE void load(unsigned entry) {
    if (entry >= entries()) return;
    const int token = __shfl_sync(~0U, box_token_, entry / 2);
    const int outer = __shfl_sync(~0U, box_outer_, entry / 2);
    FullBarrier& landed = memory_.landed[slot(entry)];
    if (unlikely(token < 0)) {
      gather(entry);
      expect_async_copies(landed);
      __syncwarp();
      if (cute::elect_one_sync()) landed.arrive();
    } else if (cute::elect_one_sync()) {
      landed.arrive_and_expect_tx(kWarpKeys * kHeadSize * sizeof(T));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        cute::SM90_TMA_LOAD_4D::copy(
            &map(entry), address_of(landed),
            static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST),
            memory_.slots[slot(entry)].chunk(warp_ * kWarpKeys, 8 * panel), panel * kPanelColumns,
            token, keys_.head, outer);
      }
    }
  }

  SAMEBITS_DEVICE Tile<kHeadSize>& wait_for(unsigned entry) const {
    memory_.landed[slot(entry)].wait((earlier_ + entry) / kSlots % 2);
    return memory_.slots[slot(entry)];
  }

 private:
  static constexpr int kPanels = Tile<kHeadSize>::kPanels;

  SAMEBITS_DEVICE unsigned slot(unsigned entry) const { return (earlier_ + entry) % kSlots; }
  SAMEBITS_DEVICE int first_of_run(int tile) const { return tile * kTileKeys + warp_ * kWarpKeys; }
  SAMEBITS_DEVICE const CUtensorMap& map(unsigned entry) const {
    return entry % 2 == 0 ? params_.maps.k : params_.maps.v;
  }

  SAMEBITS_DEVICE void gather(unsigned entry) {
    constexpr int kChunks = kHeadSize / Pack<T>::kSize;
    const AttentionProblem& p = params_.problem;
    const int key = first_of_run(entry / 2) + lane() % kWarpKeys;
    const T* own = keys_.present.has(key) ? p.key<T>(entry % 2 == 0 ? p.k : p.v, keys_.sequence,
                                                     keys_.head, keys_.first + key)
                                          : nullptr;
    has_lost_keys_ |= __any_sync(~0U, keys_.present.has(key) && own == nullptr);
    const int chunk = lane() % kChunks;
#pragma unroll 4
    for (int done = 0; done < kWarpKeys; done += 32 / kChunks) {
      const int row = done + lane() / kChunks;
      const T* vector = of_lane(own, row);
      start_copy(memory_.slots[slot(entry)].chunk(warp_ * kWarpKeys + row, chunk),
                 vector + chunk * Pack<T>::kSize,
                 vector != nullptr && chunk * Pack<T>::kSize < Config::head_size(p));
    }
  }

  const Params& params_;
  Memory& memory_;
  int warp_;
  unsigned earlier_;
  Keys keys_;
  // Lane i has the coordinates of this warp's run in tile i. The token is -1 if TMA cannot take it.
  int box_token_;
  int box_outer_;
  bool has_lost_keys_ = false;
};

}  // namespace samebits::gpu::attention::decode
