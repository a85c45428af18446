// A warp that loads tiles. One has those of k, and two take turns at those of v, since they may
// have to wait for a tile and clean it.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>

#include "cuda/sm90/attention/shared.cuh"

namespace samebits::gpu::attention {

template <class Config>
class Producer {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;

 public:
  // `index` is 0 for k.
  SAMEBITS_DEVICE Producer(const Params& params, Shared<kHeadSize>& shared, int index)
      : params_(params), shared_(shared), is_v_(index > 0), turn_(index % 2) {}

  SAMEBITS_DEVICE void run() {
    if (params_.maps.run_keys > 0 && cute::elect_one_sync()) cute::prefetch_tma_descriptor(&map());
    cudaGridDependencySynchronize();
    if (is_v_ && turn_ == 0) skip_tile(0);
    for (unsigned entry = 0;; ++entry) {
      shared_.item_ring.wait_until_full(entry);
      const WorkItem& item = shared_.assignment(entry).item;
      if (item.is_last()) break;
#pragma unroll 1
      for (int tile = is_v_ ? (turn_ - tiles_ - 1) % 2 : 0; tile < item.keys.tiles;
           tile += 1 + is_v_) {
        load_tile(item, tile);
      }
      tiles_ += item.keys.tiles;
      __syncwarp();
      shared_.item_ring.release(entry);
    }
    if (!is_v_) skip_tile(tiles_);
  }

 private:
  SAMEBITS_DEVICE const CUtensorMap& map() const { return is_v_ ? params_.maps.v : params_.maps.k; }

  // The first entry has no v, and the last no k.
  SAMEBITS_DEVICE void skip_tile(unsigned entry) {
    shared_.ring.sleep_until_empty(entry);
    shared_.ring.publish(entry);
  }

  SAMEBITS_DEVICE void load_tile(const WorkItem& item, int index) {
    const AttentionProblem& p = params_.problem;
    auto& ring = shared_.ring;
    const unsigned entry = tiles_ + index + is_v_;
    Tile<kHeadSize>& tile = (is_v_ ? shared_.v : shared_.k)[ring.slot(entry)];
    const int first_key = item.keys.first_key(params_, index);
    const int count = min(max(item.keys.seen_by_any - first_key, 0), kTileKeys);
    const bool needs_cleaning = is_v_ && item.keys.needs_mask(index);
    const Runs runs(params_.maps, p, item.sequence, item.head, first_key, count);
    ring.sleep_until_empty(entry);
    if (runs.exist()) {
      FullBarrier& landed = shared_.landed[turn_];
      runs.copy(tile, map(), needs_cleaning ? landed : ring.full(entry),
                item.sequence.queries * p.group <= kBlockRows);
      if (!needs_cleaning) return ring.publish(entry);
      __syncwarp();
      if (cute::elect_one_sync()) landed.arrive();
      landed.wait(landings_++ % 2);
    } else {
      const Heads<const void>& of = is_v_ ? p.v : p.k;
      gather<T>(tile, 0, count, of.stride,
                [&](int key) { return p.key<T>(of, item.sequence, item.head, first_key + key); });
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncwarp();
    }
    if (needs_cleaning) {
      clean<T>(tile, shared_.non_finite[ring.slot(entry)],
               max(item.keys.seen_by_all - first_key, 0), count);
    }
    cutlass::arch::fence_view_async_shared();  // wgmma does not read as these threads wrote
    ring.publish(entry);
  }

  const Params& params_;
  Shared<kHeadSize>& shared_;
  int is_v_;
  int turn_;
  // How many of each there have been.
  unsigned tiles_ = 0;
  unsigned landings_ = 0;
};

}  // namespace samebits::gpu::attention
