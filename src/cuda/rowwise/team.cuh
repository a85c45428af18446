// The threads that share a row: part of a warp, a block, or a cluster of blocks.
//
// A thread holds kPacks packs of 8 columns. A warp's packs are one aligned run of columns, and the
// warps' runs follow one another, so every partial sum is a subtree of the row's tree and the shape
// of the team cannot change a bit. A row wider than its team takes several spans.
#pragma once

#include <cstdint>

#include "arith/tree.h"
#include "cuda/pack.cuh"
#include "cuda/rowwise/row_kernels.h"

namespace samebits::gpu {

// The tree over a row's spans has no more levels than this.
inline constexpr int kSpanLevels = 24;

// Where one of a thread's packs lies in the row.
template <bool kDense>
struct Place {
  int pack;
  std::int64_t column;
  int valid;  // how many of its columns are within the row; any number
};

template <class T>
struct Values {
  T of[kPackColumns];
};

// If kDense, every operand's rows are contiguous, aligned and a whole number of packs long.
template <int kPacksPerThread, bool kDense>
class Team {
 public:
  static constexpr int kPacks = kPacksPerThread;
  using At = Place<kDense>;

  SAMEBITS_DEVICE Team(std::int64_t rows, std::int64_t width, TeamShape shape)
      : shape_(shape),
        lanes_(kPacks == kManyPacks ? kWarpSize : lesser<int>(blockDim.x, kWarpSize)),
        warps_(blockDim.x / kWarpSize * shape.blocks),
        warp_((blockIdx.x % shape.blocks * blockDim.x + threadIdx.x) / kWarpSize),
        row_(std::int64_t{blockIdx.x / shape.blocks} * blockDim.y + threadIdx.y),
        has_row_(row_ < rows),
        width_(has_row_ ? width : 0) {  // spare threads still take part in shuffles
#if __CUDA_ARCH__ >= 900
    // Ends in the first reduction: a block's shared memory exists only once the block has started.
    if (shape_.blocks > 1) __cluster_barrier_arrive_relaxed();
#endif
  }

  SAMEBITS_DEVICE std::int64_t row() const { return has_row_ ? row_ : 0; }
  SAMEBITS_DEVICE bool leads() const { return has_row_ && warp_ == 0 && threadIdx.x == 0; }
  SAMEBITS_DEVICE bool holds_whole_row() const { return shape_.spans == 1; }

  SAMEBITS_DEVICE At place(int span, int pack) const {
    const int step = lanes_ * kPackColumns;
    const std::int64_t first = (std::int64_t{span} * warps_ + warp_) * (kPacks * step) +
                               threadIdx.x % kWarpSize * kPackColumns;
    const int left = static_cast<int>(greater(lesser(width_ - first, kPacks * step), 0));
    return {pack, first + pack * step, left - pack * step};
  }

  // The last pass over the producer's row: calls visit(place, values) for each of this thread's
  // packs.
  template <class Producer, class Visit>
  SAMEBITS_DEVICE void for_each(Producer& producer, Visit visit) const {
    for (int span = 0; span < shape_.spans; ++span) {
      producer.seek(*this, span);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const At at = place(span, pack);
        if (at.valid <= 0) continue;
        producer.finish(at);
        visit(at, producer.values(at));
      }
    }
  }

  // The tree of map(value) over the producer's row, for every thread. `identity` pads the row.
  template <class Producer, class T, class Map, class Join>
  SAMEBITS_DEVICE T reduce(Producer& producer, T identity, Map map, Join join) {
    T stack[kSpanLevels];
    for (int span = 0;; ++span) {
      producer.seek(*this, span);
      T packs[kPacks];
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const At at = place(span, pack);
        const Values<float> values = producer.values(at);
        T mapped[kPackColumns];
#pragma unroll
        for (int i = 0; i < kPackColumns; ++i) mapped[i] = map(values.of[i]);
        if (!kDense && at.valid < kPackColumns) {
#pragma unroll
          for (int i = 0; i < kPackColumns; ++i) mapped[i] = i < at.valid ? mapped[i] : identity;
        }
        packs[pack] = at.valid > 0 ? arith::tree(mapped, kPackColumns, join) : identity;
      }
      T total = across_warps(across_packs(packs, join), identity, join);
      const arith::TreeStep step(span, shape_.spans);
#pragma unroll 1
      for (int level = step.pending - 1; level >= step.slot; --level) {
        total = join(stack[level], total);
      }
      if (span + 1 == shape_.spans) return total;
      stack[step.slot] = total;
    }
  }

 private:
  // Joins lanes that are from `first` up to `end` apart.
  template <class T, class Join>
  SAMEBITS_DEVICE static T across_lanes(T value, Join join, int first = 1, int end = kWarpSize) {
#pragma unroll
    for (int distance = first; distance < kWarpSize; distance *= 2) {
      if (distance < end) value = join(value, __shfl_xor_sync(~0U, value, distance));
    }
    return value;
  }

  // Each pack is reduced across the lanes, and then the packs are. In the first steps two lanes
  // trade halves of their packs, which takes far fewer shuffles and leaves pack p with lane p.
  template <class T, class Join>
  SAMEBITS_DEVICE T across_packs(T (&packs)[kPacks], Join join) const {
#pragma unroll
    for (int distance = 1; distance < kPacks; distance *= 2) {
      const bool takes_odd = (threadIdx.x & distance) != 0;
#pragma unroll
      for (int i = 0; i < kPacks / distance; i += 2) {
        const T even = packs[i];
        const T odd = packs[i + 1];
        packs[i / 2] =
            join(takes_odd ? odd : even, __shfl_xor_sync(~0U, takes_odd ? even : odd, distance));
      }
    }
    return across_lanes(across_lanes(packs[0], join, kPacks, lanes_), join, 1, kPacks);
  }

  template <class T, class Join>
  SAMEBITS_DEVICE T across_warps(T value, T identity, Join join) {
    if (warps_ <= 1) return value;
    // Two sets, so that one barrier to a reduction is enough.
    __shared__ T sets[2][kMaxTeamWarps];
    T* partials = sets[reductions_ % 2];
    const int lane = threadIdx.x % kWarpSize;
    ++reductions_;
    if (shape_.blocks == 1) {
      if (lane == 0) partials[warp_] = value;
      __syncthreads();
      return across_lanes(lane < warps_ ? partials[lane] : identity, join);
    }
#if __CUDA_ARCH__ >= 900
    if (reductions_ == 1) __cluster_barrier_wait();
    if (lane < shape_.blocks)
      static_cast<T*>(__cluster_map_shared_rank(partials, lane))[warp_] = value;
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
#endif
    constexpr int kEach = kMaxTeamWarps / kWarpSize;
    T mine[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      mine[i] = lane * kEach + i < warps_ ? partials[lane * kEach + i] : identity;
    }
    return across_lanes(arith::tree(mine, kEach, join), join);
  }

  TeamShape shape_;
  int lanes_;
  int warps_;
  int warp_;
  std::int64_t row_;
  bool has_row_;
  std::int64_t width_;
  int reductions_ = 0;
};

}  // namespace samebits::gpu
