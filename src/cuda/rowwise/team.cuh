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
struct Place {
  int pack;
  std::int64_t column;
  int valid;  // how many of its columns are within the row
};

template <class T>
struct Values {
  T of[kPackColumns];
};

template <int kPacksPerThread>
class Team {
 public:
  static constexpr int kPacks = kPacksPerThread;

  SAMEBITS_DEVICE Team(std::int64_t rows, std::int64_t width, TeamShape shape)
      : shape_(shape),
        lanes_(lesser<int>(blockDim.x, kWarpSize)),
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

  SAMEBITS_DEVICE Place place(int span, int pack) const {
    const std::int64_t run = (std::int64_t{span} * warps_ + warp_) * kPacks + pack;
    const std::int64_t column = (run * lanes_ + threadIdx.x % kWarpSize) * kPackColumns;
    return {pack, column, static_cast<int>(greater(lesser(width_ - column, kPackColumns), 0))};
  }

  // The last pass over the producer's row: calls visit(place, values) for each of this thread's
  // packs.
  template <class Producer, class Visit>
  SAMEBITS_DEVICE void for_each(Producer& producer, Visit visit) const {
    for (int span = 0; span < shape_.spans; ++span) {
      producer.seek(*this, span);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const Place at = place(span, pack);
        if (at.valid == 0) continue;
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
        const Place at = place(span, pack);
        const Values<float> values = producer.values(at);
        T mapped[kPackColumns];
#pragma unroll
        for (int i = 0; i < kPackColumns; ++i) mapped[i] = map(values.of[i]);
        if (at.valid < kPackColumns) {
#pragma unroll
          for (int i = 0; i < kPackColumns; ++i) mapped[i] = i < at.valid ? mapped[i] : identity;
        }
        packs[pack] = across_lanes(arith::tree(mapped, kPackColumns, join), join);
      }
      T total = across_warps(arith::tree(packs, kPacks, join), identity, join);
      const arith::TreeStep step(span, shape_.spans);
      for (int level = step.pending - 1; level >= step.slot; --level) {
        total = join(stack[level], total);
      }
      if (span + 1 == shape_.spans) return total;
      stack[step.slot] = total;
    }
  }

 private:
  template <class T, class Join>
  SAMEBITS_DEVICE T across_lanes(T value, Join join) const {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const T other = __shfl_xor_sync(~0U, value, distance);
      if (distance < lanes_) value = join(value, other);
    }
    return value;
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
