// The threads that share a row: part of a warp, a block, or the same part of each block of a
// cluster.
//
// A thread holds kPacks packs of 8 columns. A warp's packs are one aligned run of columns, and the
// warps' runs follow one another, so every partial sum is a subtree of the row's tree and the shape
// of the team cannot change a bit. A row wider than its team takes several spans.
#pragma once

#include <cstdint>

#include "arith/tree.h"
#include "cuda/common/pack.cuh"
#include "cuda/rowwise/cluster_exchange.cuh"
#include "cuda/rowwise/row_kernels.h"

namespace samebits::gpu {

// The tree over a row's spans has no more levels than this.
inline constexpr int kSpanLevels = 24;

enum class Access : std::uint8_t {
  kDense,    // every operand's rows are contiguous, aligned and a whole number of packs long
  kStrided,  // or not
  kCalled,   // the same through a call, which is slower, and a fraction of the code
};

// Where one of a thread's packs lies in the row.
template <Access kAccess>
struct Place {
  int pack;
  std::int64_t column;
  int valid;  // how many of its columns are within the row; any number
};

template <class T>
struct Values {
  T of[kPackColumns];
};

// A row may be passed over several times. After the last, nothing of it is read again.
enum class Pass : std::uint8_t { kEarlier, kLast };

template <int kPacksPerThread, Access kAccess, Reach kReach>
class Team {
 public:
  static constexpr int kPacks = kPacksPerThread;
  // For a thread. The largest block has no more than 64, and fewer let more rows be in flight.
  static constexpr int kRegisters = kReach == Reach::kOneBlock ? 48 : 64;
  using At = Place<kAccess>;

  SAMEBITS_DEVICE Team(const RowProblem& problem, const TeamShape& shape) : shape_(shape) {
    const unsigned block = shape.backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    if constexpr (kIsBlock) {
      warp_ = threadIdx.x / kWarpSize;
      row_ = block;
      width_ = problem.width;
      return;
    }
    if (kPacks != kManyPacks) lanes_ = lesser<int>(blockDim.x, kWarpSize);
    const unsigned group = shape.blocks == 1 ? block : block / shape.blocks;
    const int warps = ceil_div(blockDim.x, kWarpSize);
    warps_ = warps * shape.blocks;
    warp_ = (block - group * shape.blocks) * warps + threadIdx.x / kWarpSize;
    row_ = std::int64_t{group} * blockDim.y + threadIdx.y;
    has_row_ = row_ < problem.rows.count;
    if (shape.bands != 0) {
      const unsigned matrix = group < shape.bands ? 0 : group / shape.bands;
      band_ = group - matrix * shape.bands;
      row_ = std::int64_t{band_} * kBandRows + threadIdx.y;
      has_row_ = row_ < problem.matrix_rows;
      row_ += matrix * problem.matrix_rows;
    }
    width_ = has_row_ ? problem.width : 0;  // spare threads still take part in shuffles
    if (shape_.clustered) ClusterExchange::open();
  }

  // Those of this team's row.
  SAMEBITS_DEVICE RowProblem::Offsets offsets(const RowProblem& problem) const {
    RowProblem::Offsets result = problem.rows.offsets(has_row_ ? row_ : 0);
    result.of[RowProblem::kSummary] += band_ * problem.band_stride;
    return result;
  }

  SAMEBITS_DEVICE bool leads() const { return has_row_ && warp_ == 0 && threadIdx.x == 0; }
  SAMEBITS_DEVICE std::int64_t width() const { return width_; }
  SAMEBITS_DEVICE int spans() const { return kReach == Reach::kSpans ? shape_.spans : 1; }
  SAMEBITS_DEVICE bool holds_whole_row() const { return spans() == 1; }

  // For a team that takes row after row. The compiler would otherwise work out all places and
  // addresses once, and spill them.
  SAMEBITS_DEVICE void forget_places() { asm volatile("" : "+r"(warp_)); }

  SAMEBITS_DEVICE At place(int span, int pack) const {
    using Column = std::conditional_t<kIsBlock, int, std::int64_t>;
    const int step = lanes_ * kPackColumns;
    const Column first = (static_cast<Column>(span) * warps_ + warp_) * (kPacks * step) +
                         static_cast<int>(threadIdx.x % kWarpSize * kPackColumns);
    const Column left = static_cast<Column>(width_) - first;
    const int valid = static_cast<int>(kIsBlock ? left : greater(lesser(left, kPacks * step), 0));
    return {pack, std::int64_t{first} + pack * step, valid - pack * step};
  }

  // Calls visit(place) for each of this thread's packs of a span that is within the row.
  template <class Visit>
  SAMEBITS_DEVICE void for_each_pack(int span, Visit visit) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const At at = place(span, pack);
      if (at.valid > 0) visit(at);
    }
  }

  // The same for all of the producer's row, as the last pass over it.
  template <class Producer, class Visit>
  SAMEBITS_DEVICE void drain(Producer& producer, Visit visit) const {
    for (int span = 0; span < spans(); ++span) {
      producer.seek(*this, span, Pass::kLast);
      for_each_pack(span, visit);
    }
  }

  // The tree of map(value) over the producer's row, for every thread. `identity` pads the row.
  template <class Producer, class T, class Map, class Join>
  SAMEBITS_DEVICE T reduce(Producer& producer, T identity, Map map, Join join) {
    T stack[kReach == Reach::kSpans ? kSpanLevels : 1];
    for (int span = 0;; ++span) {
      producer.seek(*this, span, Pass::kEarlier);
      T packs[kPacks];
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const At at = place(span, pack);
        const Values<float> values = producer.values(at);
        T mapped[kPackColumns];
#pragma unroll
        for (int i = 0; i < kPackColumns; ++i) mapped[i] = map(values.of[i]);
        if (kAccess != Access::kDense && at.valid < kPackColumns) {
#pragma unroll
          for (int i = 0; i < kPackColumns; ++i) mapped[i] = i < at.valid ? mapped[i] : identity;
        }
        packs[pack] = at.valid > 0 ? arith::tree(mapped, kPackColumns, join) : identity;
      }
      T total = across_warps(across_packs(packs, join), identity, join);
      const arith::TreeStep step(span, spans());
#pragma unroll 1
      for (int level = step.pending - 1; level >= step.slot; --level) {
        total = join(stack[level], total);
      }
      if (span + 1 == spans()) return total;
      stack[step.slot] = total;
    }
  }

  // Joins a value from each thread of the row, in an order that is not the tree's.
  template <class T, class Join>
  SAMEBITS_DEVICE T across_row(T value, T identity, Join join) {
    return across_warps(across_lanes(value, join, 1, lanes_), identity, join);
  }

  // The tree of the packs' values within aligned runs of `columns`, a power of two of at least four
  // packs that is at most a warp's run. A thread gets that of the run which has its `kept_pack`.
  //
  // In the first steps two lanes trade halves of their packs, which takes far fewer shuffles than
  // reducing each pack alone.
  template <class T, class Join>
  SAMEBITS_DEVICE T across_packs(T (&packs)[kPacks], Join join,
                                 int columns = kPacks * kWarpSize * kPackColumns) const {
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
    const int run = columns / kPackColumns;
    T value = across_lanes(packs[0], join, kPacks, lesser(lanes_, run));
#pragma unroll
    for (int distance = 1; distance < kPacks; distance *= 2) {
      if (distance * lanes_ < run) value = join(value, __shfl_xor_sync(~0U, value, distance));
    }
    return value;
  }

  SAMEBITS_DEVICE static int kept_pack() { return threadIdx.x % kPacks; }

  // The value of the neighbouring thread whose kept_pack is `pack`.
  template <class T>
  SAMEBITS_DEVICE static T from_keeper(T value, int pack) {
    return __shfl_sync(~0U, value, pack, kPacks);
  }

  // Joins the values of the threads that have this one's columns in the block's other rows.
  template <class T, class Join>
  SAMEBITS_DEVICE T across_rows(T value, Join join) {
    if (kIsBlock || blockDim.y == 1) return value;
    __shared__ T sets[2][kMaxBandPartials];
    T* partials = sets[band_reductions_++ % 2];
    const int thread = threadIdx.y * lanes_ + threadIdx.x;
    value = across_lanes_from(value, join, lanes_);
    if (thread % kWarpSize < lanes_) partials[thread / kWarpSize * lanes_ + threadIdx.x] = value;
    __syncthreads();
    const int count = blockDim.y * lanes_ / kWarpSize * lanes_;
#pragma unroll 2
    for (int i = thread % kWarpSize; i < count; i += kWarpSize) value = join(value, partials[i]);
    return across_lanes_from(value, join, lanes_);
  }

 private:
  static constexpr bool kIsBlock = kReach == Reach::kOneBlock;

  // Joins lanes that are from `first` up to `end` apart.
  template <class T, class Join>
  SAMEBITS_DEVICE static T across_lanes(T value, Join join, int first, int end) {
#pragma unroll
    for (int distance = first; distance < kWarpSize; distance *= 2) {
      if (distance < end) value = join(value, __shfl_xor_sync(~0U, value, distance));
    }
    return value;
  }

  template <class T, class Join>
  SAMEBITS_DEVICE static T across_lanes_from(T value, Join join, int first) {
#pragma unroll
    for (int distance = kUsualPacks; distance < kWarpSize; distance *= 2) {
      if (distance >= first) value = join(value, __shfl_xor_sync(~0U, value, distance));
    }
    return value;
  }

  template <class T, class Join>
  SAMEBITS_DEVICE T across_warps(T value, T identity, Join join) {
    const int count = kIsBlock ? blockDim.x / kWarpSize : shape_.partials(blockDim.x);
    if (!kIsBlock && count == 1) return value;
    // Two sets, so that one barrier to a reduction is enough.
    extern __shared__ std::uint32_t sets[];
    const int round = reductions_++;
    std::uint32_t* words =
        sets + (kIsBlock ? round % 2 : round % 2 * blockDim.y + threadIdx.y) * count;
    const auto partial = [&](int i) {
      return i < count ? arith::reinterpret<T>(words[i]) : identity;
    };
    const auto word = arith::reinterpret<std::uint32_t>(value);
    const int lane = threadIdx.x % kWarpSize;
    if (kIsBlock || !shape_.clustered) {
      if (lane == 0) words[threadIdx.x / kWarpSize] = word;
      __syncthreads();
      return across_lanes(partial(lane), join, 1, kWarpSize);
    }
    ClusterExchange::trade(round, word, words + warp_, lane, lanes_, shape_.blocks,
                           count * blockDim.y);
    constexpr int kEach = kMaxTeamWarps / kWarpSize;
    T mine[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) mine[i] = partial(lane * kEach + i);
    return across_lanes(arith::tree(mine, kEach, join), join, 1, lanes_);
  }

  const TeamShape& shape_;
  int lanes_ = kWarpSize;
  int warps_ = 0;  // of the row, where a part of one counts as one
  int warp_;
  int band_ = 0;
  std::int64_t row_;
  bool has_row_ = true;
  std::int64_t width_;
  int reductions_ = 0;
  int band_reductions_ = 0;
};

}  // namespace samebits::gpu
