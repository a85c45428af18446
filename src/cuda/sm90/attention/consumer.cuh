// A warpgroup that takes 64 rows of each work item through its keys.
//
// The softmax takes longer than the two products, and one warp cannot issue it any faster. So a
// block has as many consumers as the registers allow, and each one's products run beside the
// others' softmax.
#pragma once

#include "cuda/attention/epilogue.cuh"
#include "cuda/attention/masked_tile.cuh"
#include "cuda/sm90/attention/products.cuh"
#include "cuda/sm90/attention/shared.cuh"

namespace samebits::gpu::attention {

template <class Config>
class Consumer {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kBlockRows = block_rows_for(kHeadSize);
  using Results = Epilogue<Config, kSharedTotals>;
  using Own = Assignment<kBlockRows>;

 public:
  SAMEBITS_DEVICE Consumer(const Params& params, Shared<kHeadSize>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), softmax_(params.problem.rate) {}

  SAMEBITS_DEVICE void run() {
    const AttentionProblem& p = params_.problem;
    typename Results::LocalTotals local_totals;
    Results epilogue(params_, shared_.totals[warp_], local_totals, warp_);
    Ring<1>& q_ring = shared_.q_rings[warp_ / kConsumerWarps];
#pragma unroll 1
    for (unsigned item = 0;; ++item) {
      shared_.item_ring.wait_until_full(item);
      const Own& own = shared_.assignment(item);
      const int end_tile = uniform(own.item.keys.end_tile);
      const int first_unmasked = Config::first(uniform(own.item.keys.first_unmasked));
      const int end_unmasked = uniform(own.item.keys.end_unmasked);
      if (end_tile == 0) return;
      q_ring.wait_until_full(item);
      cutlass::arch::fence_view_async_shared();  // wgmma does not read as the producer wrote
#pragma unroll 1
      for (int tile = Config::first(uniform(own.item.keys.first_tile)); tile < end_tile;) {
        const int first = tile;
        const int end = min((first | (kSegmentTiles - 1)) + 1, end_tile);
        Values values;
        leave_unset(values);
#pragma unroll 1
        do {
          Scores scores;
          score(scores);
          if (unlikely(tile + 1 == end_tile)) q_ring.release(item);
          if (unlikely(Config::has_cap(p))) OnlineSoftmax::cap(scores, p.scale_over_cap);
          const bool needs_mask = tile < first_unmasked || tile >= end_unmasked;
          if (unlikely(needs_mask)) hide_unseen<Config>(scores, params_, own, warp_, tile);
          softmax_.raise_top(scores);
          if (tile > first) softmax_.rescale(values);
          add_values(values, scores, tile > first);
          if (unlikely(needs_mask)) {
            const SpoiledKeys& spoiled = shared_.spoiled[shared_.v_ring.slot(entry_)];
            restore_non_finite<T>(values, spoiled, params_, own, warp_, tile);
          }
          shared_.v_ring.release(entry_++);
        } while (++tile < end);
        epilogue.add(values, softmax_.end_segment(), own, first / kSegmentTiles, end == end_tile);
      }
      __syncwarp();
      shared_.item_ring.release(item);
    }
  }

 private:
  using Values = typename Results::Values;
  static constexpr int kGroups = 2;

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

  const Params& params_;
  Shared<kHeadSize>& shared_;
  int warp_;
  unsigned entry_ = 0;  // of the rings of k and v
  OnlineSoftmax softmax_;
};

}  // namespace samebits::gpu::attention
