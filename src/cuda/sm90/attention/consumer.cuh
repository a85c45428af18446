// A warpgroup that takes 64 rows of each work item through its keys.
//
// The softmax takes about as long as the two products, so it has to run beside them. A consumer
// weighs one tile while its product with the values of the tile before is under way, even if that
// was another work item's, and the two consumers take turns at starting theirs. Every other
// instruction in the loop competes with the other consumer's softmax, so what is rare is looked up,
// not kept.
#pragma once

#include "cuda/sm90/attention/epilogue.cuh"
#include "cuda/sm90/attention/products.cuh"

namespace samebits::gpu::attention {

template <class Config>
class Consumer {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;

 public:
  SAMEBITS_DEVICE Consumer(const Params& params, Shared<kHeadSize>& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        softmax_(params.problem.rate),
        epilogue_(params, shared, warp) {}

  SAMEBITS_DEVICE void run() {
    if (index() == 1) pass_turn();
    TileCursor previous{.unmasked_tiles = 1};  // the tile whose weights are in registers
    TileCursor cursor = begin_item(0);
#pragma unroll 1
    for (unsigned entry = 0;; ++entry) {
      shared_.ring.wait_until_full(entry);
      wait_for_turn();
      start_scores(entry);
      start_values(entry, previous.starts_segment());
      pass_turn();
      SegmentWeights ended;
      if (unlikely(cursor.starts_segment())) ended = softmax_.end_segment();

      cute::warpgroup_wait<1>();
      fence_registers(scores_);
      if (unlikely(cursor.needs_mask())) mask(cursor);
      softmax_.raise_top(scores_);
      // As a branch this also keeps ptxas from moving the next wait ahead of the maximum.
      if (unlikely(cursor.is_last())) shared_.q_rings[index()].release(cursor.item);

      cute::warpgroup_wait<0>();
      fence_registers(values_);
      fence_registers(weights_);
      if (unlikely(previous.needs_mask())) restore_non_finite(previous, entry);
      shared_.ring.release(entry);
      if (unlikely(cursor.starts_segment() && entry > 0)) {
        epilogue_.add(values_, ended, assignment(previous), previous.tile / kSegmentTiles,
                      cursor.tile == 0);
      }
      if (unlikely(cursor.tiles == 0)) break;
      if (!cursor.starts_segment()) softmax_.rescale(values_);
      softmax_.weigh<T>(weights_, scores_);
      previous = cursor;
      if (unlikely(++cursor.tile == cursor.tiles)) cursor = begin_item(cursor.item + 1);
    }
    if (index() == 0) wait_for_turn();  // no barrier is left half met
  }

 private:
  static constexpr int kFirstTurnBarrier = 1;  // 0 is __syncthreads'

  // A tile of a work item.
  struct TileCursor {
    unsigned item;
    unsigned tile;
    unsigned tiles;
    unsigned unmasked_tiles;

    SAMEBITS_DEVICE bool starts_segment() const { return tile % kSegmentTiles == 0; }
    SAMEBITS_DEVICE bool is_last() const { return tile + 1 == tiles; }
    SAMEBITS_DEVICE bool needs_mask() const { return tile >= unmasked_tiles; }
  };

  SAMEBITS_DEVICE int index() const { return warp_ / kConsumerWarps; }

  SAMEBITS_DEVICE const Assignment& assignment(const TileCursor& cursor) const {
    return shared_.assignment(cursor.item);
  }

  SAMEBITS_DEVICE TileCursor begin_item(unsigned number) const {
    shared_.q_rings[index()].wait_until_full(number);
    cutlass::arch::fence_view_async_shared();  // wgmma does not read as the scheduler wrote
    const WorkItem& item = shared_.assignment(number).item;
    return {number, 0, uniform<unsigned>(item.keys.tiles),
            uniform<unsigned>(item.keys.unmasked_tiles)};
  }

  SAMEBITS_DEVICE void wait_for_turn() const {
    if (params_.consumers == 1) return;
    asm volatile("bar.sync %0, %1;" ::"r"(kFirstTurnBarrier + index()), "n"(2 * kWarpgroupThreads));
  }
  SAMEBITS_DEVICE void pass_turn() const {
    if (params_.consumers == 1) return;
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstTurnBarrier + 1 - index()),
                 "n"(2 * kWarpgroupThreads));
  }

  // The first entry has no v and the last no k. Their products run on whatever is there, unused,
  // which keeps branches out of the loop.
  SAMEBITS_DEVICE void start_scores(unsigned entry) {
    fence_registers(scores_);
    fence_registers(values_);
    fence_registers(weights_);
    cute::warpgroup_arrive();
    start_dot_products<T, kHeadSize>(scores_,
                                     shared_.q.bytes + index() * kConsumerRows * kBlockRowBytes,
                                     shared_.k[shared_.ring.slot(entry)].bytes);
    cute::warpgroup_commit_batch();
  }

  SAMEBITS_DEVICE void start_values(unsigned entry, bool starts_segment) {
    start_weighted_sums<T>(values_, weights_, shared_.v[shared_.ring.slot(entry)].bytes,
                           !starts_segment);
    cute::warpgroup_commit_batch();
  }

  // How many of a tile's keys one of this thread's two rows sees.
  SAMEBITS_DEVICE int seen_of_tile(const TileCursor& cursor, int half) const {
    const Assignment& own = assignment(cursor);
    const int seen = own.seen[warp_ * kWarpRows + pair_row(half)];
    return min(seen - own.item.keys.first_key(params_, cursor.tile), kTileKeys);
  }

  SAMEBITS_DEVICE void mask(const TileCursor& cursor) {
    OnlineSoftmax::mask(scores_, {seen_of_tile(cursor, 0), seen_of_tile(cursor, 1)});
  }

  // What a producer has set aside spoils its column, in the rows that see it.
  SAMEBITS_DEVICE void restore_non_finite(const TileCursor& cursor, unsigned entry) {
    const NonFiniteValues<kHeadSize>& non_finite = shared_.non_finite[shared_.ring.slot(entry)];
    if (unlikely(__any_sync(~0U, non_finite.any))) {
      const int seen[] = {seen_of_tile(cursor, 0), seen_of_tile(cursor, 1)};
#pragma unroll
      for (int i = 0; i < kHeadSize / 2; ++i) {
        if (non_finite.first_key[column_of(i)] < seen[row_of(i)]) values_[i] = NAN;
      }
      __syncwarp();
    }
  }

  const Params& params_;
  Shared<kHeadSize>& shared_;
  int warp_;
  OnlineSoftmax softmax_;
  Epilogue<Config> epilogue_;
  Scores scores_ = {};
  RoundedWeights weights_ = {};
  float values_[kHeadSize / 2] = {};
};

}  // namespace samebits::gpu::attention
