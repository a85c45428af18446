// A warp that loads tiles. One has those of k, and two take turns at those of v, since they may
// have to wait for a tile and clean it. Each also loads one consumer's queries, if there is one.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>

#include "cuda/sm90/attention/query_loader.cuh"

namespace samebits::gpu::attention {

template <class Config>
class Producer {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;
  // A slot has one producer, or it could run a whole lap ahead of the slot's barrier.
  static constexpr int kTurns = lesser(Shared<kHeadSize>::kSlots, 2);

 public:
  // `index` is 0 for k.
  SAMEBITS_DEVICE Producer(const Params& params, Shared<kHeadSize>& shared, int index)
      : params_(params),
        shared_(shared),
        is_v_(index > 0),
        turn_(index % 2),
        consumer_(kProducers - 1 - index) {}

  SAMEBITS_DEVICE void run() {
    if (params_.maps.run_keys > 0 && cute::elect_one_sync()) cute::prefetch_tma_descriptor(&map());
    cudaGridDependencySynchronize();
    for (unsigned entry = 0;; ++entry) {
      shared_.item_ring.wait_until_full(entry);
      const WorkItem& item = shared_.assignment(entry).item;
      if (item.is_last()) break;
      // The first tile of k has room before the queries do.
      int tile = is_v_ ? (turn_ - tiles_) % kTurns : 0;
      const int after_queries = is_v_ ? tile : 1;
      const int tiles = is_v_ && turn_ >= kTurns ? 0 : item.keys.tiles();
#pragma unroll 1
      for (;; tile += is_v_ ? kTurns : 1) {
        if (tile == after_queries && consumer_ < params_.consumers) {
          load_queries<Config>(params_.problem, shared_, entry, consumer_);
        }
        if (tile >= tiles) break;
        load_tile(item, tile);
      }
      tiles_ += tiles;
      __syncwarp();
      shared_.item_ring.release(entry);
    }
  }

 private:
  SAMEBITS_DEVICE const CUtensorMap& map() const { return is_v_ ? params_.maps.v : params_.maps.k; }

  SAMEBITS_DEVICE void load_tile(const WorkItem& item, int index) {
    const AttentionProblem& p = params_.problem;
    auto& ring = is_v_ ? shared_.v_ring : shared_.k_ring;
    const unsigned entry = tiles_ + index;
    Tile<kHeadSize>& tile = (is_v_ ? shared_.v : shared_.k)[ring.slot(entry)];
    const int number = Config::first(item.keys.first_tile) + index;
    const int first_key = item.keys.first_key(params_, number);
    const KeySpan present = Config::span(item.keys.seen_by_any.within(first_key, kTileKeys));
    const bool needs_cleaning = is_v_ && item.keys.needs_mask(number);
    const Runs runs(params_.maps, p, item.sequence, item.head, first_key, present);
    ring.sleep_until_empty(entry);
    if (runs.exist()) {
      FullBarrier& landed = shared_.landed[turn_];
      runs.copy(tile, map(), needs_cleaning ? landed : ring.full(entry),
                item.sequence.queries * p.group <= block_rows_for(kHeadSize));
      if (!needs_cleaning) return ring.publish(entry);
      __syncwarp();
      if (cute::elect_one_sync()) landed.arrive();
      landed.wait(landings_++ % 2);
    } else {
      gather_keys<T>(tile, p, is_v_ ? p.v : p.k, item.sequence, item.head, first_key, present);
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncwarp();
    }
    if (needs_cleaning) {
      clean<T>(tile, shared_.spoiled[ring.slot(entry)], present,
               Config::span(item.keys.seen_by_all.within(first_key, kTileKeys)));
    }
    cutlass::arch::fence_view_async_shared();  // wgmma does not read as these threads wrote
    ring.publish(entry);
  }

  const Params& params_;
  Shared<kHeadSize>& shared_;
  int is_v_;
  int turn_;
  int consumer_;
  // How many of each there have been.
  unsigned tiles_ = 0;
  unsigned landings_ = 0;
};

}  // namespace samebits::gpu::attention
