// A warpgroup that takes 64 rows of each work item through its keys.
//
// The softmax takes longer than the two products, and one warp cannot issue it any faster. So a
// block has as many consumers as the registers allow, and each one's products run beside the
// others' softmax.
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
      : params_(params), shared_(shared), warp_(warp), softmax_(params.problem.rate) {}

  SAMEBITS_DEVICE void run() {
    typename Epilogue<Config>::LocalTotals local_totals;
    Epilogue<Config> epilogue(params_, shared_, local_totals, warp_);
    Ring<1>& q_ring = shared_.q_rings[warp_ / kConsumerWarps];
#pragma unroll 1
    for (unsigned item = 0;; ++item) {
      shared_.item_ring.wait_until_full(item);
      const Assignment& own = shared_.assignment(item);
      const int tiles = uniform(own.item.keys.tiles);
      const int unmasked_tiles = uniform(own.item.keys.unmasked_tiles);
      if (tiles == 0) return;
      q_ring.wait_until_full(item);
      cutlass::arch::fence_view_async_shared();  // wgmma does not read as the producer wrote
#pragma unroll 1
      for (int tile = 0; tile < tiles;) {
        const int first = tile;
        const int end = min(first + kSegmentTiles, tiles);
        Values values;
        leave_unset(values);
#pragma unroll 1
        do {
          Scores scores;
          score(scores);
          if (unlikely(tile + 1 == tiles)) q_ring.release(item);
          if (unlikely(tile >= unmasked_tiles)) mask(scores, own, tile);
          softmax_.raise_top(scores);
          if (tile > first) softmax_.rescale(values);
          add_values(values, scores, tile > first);
          if (unlikely(tile >= unmasked_tiles)) restore_non_finite(values, own, tile);
          shared_.v_ring.release(entry_++);
        } while (++tile < end);
        epilogue.add(values, softmax_.end_segment(), own, first / kSegmentTiles, end == tiles);
      }
      __syncwarp();
      shared_.item_ring.release(item);
    }
  }

 private:
  using Values = typename Epilogue<Config>::Values;
  static constexpr int kGroups = 2;

  // Has the compiler take registers as they are, for a product that will ignore them.
  template <int kCount>
  SAMEBITS_DEVICE static void leave_unset(float (&registers)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) asm volatile("" : "=f"(registers[i]));
  }

  SAMEBITS_DEVICE void score(Scores& scores) const {
    const int first_row = warp_ / kConsumerWarps * kConsumerRows;
    shared_.k_ring.wait_until_full(entry_);
    leave_unset(scores);
    cute::warpgroup_arrive();
    start_dot_products<T, kHeadSize, kBlockRows>(scores,
                                                 shared_.q.bytes + first_row * kBlockRowBytes,
                                                 shared_.k[shared_.k_ring.slot(entry_)].bytes);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_registers(scores);
    shared_.k_ring.release(entry_);
  }

  // The product starts on half of the keys while the rest are weighed.
  SAMEBITS_DEVICE void add_values(Values& values, const Scores& scores, bool resume) {
    constexpr int kPairs = kTileKeys / 4 / kGroups;
    const std::byte* v = shared_.v[shared_.v_ring.slot(entry_)].bytes;
    softmax_.rescale_sums();
    fence_registers(values);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      std::uint32_t weights[kPairs];
      softmax_.weigh<T>(weights, scores, group * kPairs);
      fence_registers(weights);
      if (group == 0) shared_.v_ring.wait_until_full(entry_);
      cute::warpgroup_arrive();
      start_weighted_sums<T>(values, weights, v + group * kPairs * 4 * kBlockRowBytes,
                             group > 0 || resume);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_registers(values);
  }

  // How many of a tile's keys one of this thread's two rows sees.
  SAMEBITS_DEVICE int seen_of_tile(const Assignment& own, int tile, int half) const {
    const int seen = own.seen[warp_ * kWarpRows + pair_row(half)];
    return min(seen - own.item.keys.first_key(params_, tile), kTileKeys);
  }

  SAMEBITS_DEVICE void mask(Scores& scores, const Assignment& own, int tile) const {
    OnlineSoftmax::mask(scores, {seen_of_tile(own, tile, 0), seen_of_tile(own, tile, 1)});
  }

  // What a producer has set aside spoils its column, in the rows that see it.
  SAMEBITS_DEVICE void restore_non_finite(Values& values, const Assignment& own, int tile) const {
    const NonFiniteValues<kHeadSize>& non_finite = shared_.non_finite[shared_.v_ring.slot(entry_)];
    if (unlikely(__any_sync(~0U, non_finite.any))) {
      const int seen[] = {seen_of_tile(own, tile, 0), seen_of_tile(own, tile, 1)};
#pragma unroll
      for (int i = 0; i < kHeadSize / 2; ++i) {
        if (non_finite.first_key[column_of(i)] < seen[row_of(i)]) values[i] = NAN;
      }
      __syncwarp();
    }
  }

  const Params& params_;
  Shared<kHeadSize>& shared_;
  int warp_;
  unsigned entry_ = 0;  // of the rings of k and v
  OnlineSoftmax softmax_;
};

}  // namespace samebits::gpu::attention
