// What a warp does with the finished chains of its 16 rows.
#pragma once

#include <cuda/atomic>

#include "cuda/attention/backward/destinations.cuh"
#include "cuda/common/pack.cuh"

namespace samebits::gpu::attention::backward {

// Four neighbours each have a pair of each of four packs. They trade, so that each has one pack.
template <class T>
SAMEBITS_DEVICE void transpose_in_quad(Pack<T>& pack) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = (lane() & distance) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & distance) != 0) continue;
      auto& low = pack.pairs[i].bits;
      auto& high = pack.pairs[i + distance].bits;
      const std::uint32_t traded = __shfl_xor_sync(~0U, is_upper ? low : high, distance);
      low = is_upper ? traded : low;
      high = is_upper ? high : traded;
    }
  }
}

// Of this thread's row `half`, over the four threads that share it.
template <int kCount, int kValues>
SAMEBITS_DEVICE arith::Spoilage spoilage_of(const float (*totals)[kValues], int half) {
  arith::Spoilage spoilage;
#pragma unroll
  for (int i = 0; i < kCount * kValues; ++i) {
    if (row_of(i) == half) spoilage.see(totals[i / kValues][i % kValues]);
  }
  spoilage.see(__shfl_xor_sync(~0U, spoilage.addend, 1));
  spoilage.see(__shfl_xor_sync(~0U, spoilage.addend, 2));
  return spoilage;
}

// A thread's share of one row's gradients, rounded: those of kCount matrices from kFirst on.
template <class T, Side kSide, int kFirst, int kCount, int kHeadSize>
class RoundedRow {
 public:
  // Of its row `half`. Matrix 0 is multiplied by the scale.
  SAMEBITS_DEVICE RoundedRow(const float (*totals)[kHeadSize / 2], int half,
                             arith::Spoilage spoilage, float scale) {
#pragma unroll
    for (int i = 0; i < kCount * kPacks; ++i) {
      const float factor = kFirst + i / kPacks == 0 ? scale : 1.0F;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float* both = totals[i / kPacks] + i % kPacks * 16 + 4 * pair + 2 * half;
        packs_[i].pairs[pair] = arith::narrow_pair<T>(spoilage.result(both[0], factor),
                                                      spoilage.result(both[1], factor));
      }
      transpose_in_quad(packs_[i]);
    }
  }

  // The whole warp calls this. One of its rows may be waiting for another.
  SAMEBITS_DEVICE void add_to(const Destination& to, int head_size) const {
    using Turns = cuda::atomic_ref<int, cuda::thread_scope_device>;
    const bool takes_turns = kSide == kKeys && to.turns != nullptr;
    const bool keeps_count = takes_turns && lane() % 4 == 0;
    bool is_pending = to.of[0] != nullptr;
    do {
      const bool is_ready =
          !keeps_count || Turns(*to.turns).load(cuda::memory_order_acquire) >= to.turn;
      const bool is_due = __shfl_sync(~0U, is_pending && is_ready, 0, 4);
      __syncwarp();
      if (is_due) add_now(to, head_size, takes_turns && to.turn > 0);
      __syncwarp();
      if (is_due && keeps_count) Turns(*to.turns).fetch_add(kCount, cuda::memory_order_release);
      is_pending &= !is_due;
    } while (kSide == kKeys && __any_sync(~0U, is_pending));
  }

 private:
  static constexpr int kPacks = kHeadSize / 4 / Pack<T>::kSize;  // of each matrix

  SAMEBITS_DEVICE void add_now(const Destination& to, int head_size, bool follows_another) const {
#pragma unroll
    for (int i = 0; i < kCount * kPacks; ++i) {
      const int pack = i % kPacks * 4 + lane() % 4;
      if (pack * Pack<T>::kSize >= head_size) continue;
      Pack<T>* own = static_cast<Pack<T>*>(to.of[kFirst + i / kPacks]) + pack;
      const Pack<T> before = follows_another ? Pack<T>::load_aligned(own) : Pack<T>{};
      (before + packs_[i]).store_aligned(own);
    }
  }

  Pack<T> packs_[kCount * kPacks];
};

}  // namespace samebits::gpu::attention::backward
