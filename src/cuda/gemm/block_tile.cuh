// What the kernels that do without TMA share: a block's place in the output, loads of any strides
// and alignment, and the way from chains to stored results.
#pragma once

#include "arith/formulas.h"
#include "arith/tree.h"
#include "core/dispatch.h"
#include "core/gemm_problem.h"
#include "cuda/pack.cuh"

namespace samebits::gpu {

// A block computes one kRows x kColumns tile. Blocks walk bands of tiles, to share operands in L2.
template <int kRows, int kColumns>
struct BlockTile {
  IndexSpace<GemmProblem::kOperands>::Offsets offsets;
  std::int64_t row;
  std::int64_t column;

  static std::int64_t count(const GemmProblem& p) {
    return p.batch.count * ceil_div(p.m, kRows) * ceil_div(p.n, kColumns);
  }

  SAMEBITS_DEVICE explicit BlockTile(const GemmProblem& p) {
    constexpr unsigned kBand = 8;
    const auto down = static_cast<unsigned>(ceil_div(p.m, kRows));
    const auto across = static_cast<unsigned>(ceil_div(p.n, kColumns));
    offsets = p.batch.offsets(blockIdx.x / (down * across));
    unsigned index = blockIdx.x % (down * across);
    const unsigned top = index / across / kBand * kBand;
    const unsigned height = lesser(down - top, kBand);
    index -= top * across;
    row = std::int64_t{top + index % height} * kRows;
    column = std::int64_t{index / height} * kColumns;
  }
};

// kRows x kDepth of an operand, on its way from global to shared memory in a block's registers.
// Packs run along whichever dimension is contiguous.
template <class T, int kRows, int kDepth, int kThreads>
class Slab {
 public:
  SAMEBITS_DEVICE Slab(const Matrix<const void>& matrix, std::int64_t offset,
                       std::int64_t first_row, std::int64_t rows)
      : along_k_(matrix.column_stride == 1 || matrix.row_stride != 1),
        row_stride_(matrix.row_stride),
        k_stride_(matrix.column_stride),
        data_(static_cast<const T*>(matrix.data) + offset + matrix.at(first_row, 0)),
        rows_(static_cast<int>(lesser(rows - first_row, kRows))) {}

  // Readies a walk over K from `first`.
  SAMEBITS_DEVICE void seek(std::int64_t first) {
    const auto [row, k] = place(0);
    next_ = data_ + row * row_stride_ + (first + k) * k_stride_;
    const std::int64_t outer = along_k_ ? row_stride_ : k_stride_;
    whole_ = rows_ == kRows && (along_k_ ? k_stride_ : row_stride_) == 1 && outer % kSize == 0 &&
             is_aligned(next_, 16);
  }

  // Takes the next kDepth of K, of which `left` are within the range. The rest is zero, and so is
  // what lies past the last row.
  SAMEBITS_DEVICE void fetch(std::int64_t left) {
    const int first_row = place(0).x;
    if (whole_ && left >= kDepth) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i)
        packs_[i] = Pack<T>::load_aligned(next_ + i * kRowStep * row_stride_);
    } else {
      const int depth = static_cast<int>(greater(lesser(left, kDepth), 0)) - place(0).y;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const int rows = rows_ - first_row - i * kRowStep;
        packs_[i] = Pack<T>::load(next_ + i * kRowStep * row_stride_, along_k_ ? k_stride_ : 1,
                                  along_k_ ? (rows > 0 ? depth : 0) : (depth > 0 ? rows : 0));
      }
    }
    next_ += kDepth * k_stride_;
  }

  // Writes element (row, k) to to[row * kRowStride + k * kKStride]. One of the strides is 1.
  template <int kRowStride, int kKStride>
  SAMEBITS_DEVICE void deposit(T* to) const {
    constexpr int kOtherStride = kRowStride * kKStride;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const auto [row, k] = place(i);
      T* start = to + row * kRowStride + k * kKStride;
      if (along_k_ == (kKStride == 1)) {
        packs_[i].store_aligned(start);
      } else {
#pragma unroll
        for (int j = 0; j < kSize; ++j) start[j * kOtherStride] = packs_[i][j];
      }
    }
  }

 private:
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kPacks = kRows * kDepth / kSize / kThreads;
  static_assert(kPacks * kSize * kThreads == kRows * kDepth);
  static constexpr int kRowStep = kRows / kPacks;  // between a thread's packs, either way

  // (row, k) of a pack's first value.
  SAMEBITS_DEVICE int2 place(int pack) const {
    const unsigned thread = threadIdx.x;
    // Along rows, a warp takes 32 bytes at each of 16 values of K, which spreads it over the banks.
    const unsigned row =
        along_k_ ? thread / (kDepth / kSize) : (thread / (2 * kDepth) * 2 + thread % 2) * kSize;
    const unsigned k = along_k_ ? thread % (kDepth / kSize) * kSize : thread / 2 % kDepth;
    return make_int2(row + pack * kRowStep, k);
  }

  bool along_k_;
  bool whole_ = false;  // whether every pack of this walk is one aligned load, but for the last
  const T* next_ = nullptr;
  std::int64_t row_stride_;
  std::int64_t k_stride_;
  const T* data_;
  int rows_;
  Pack<T> packs_[kPacks];
};

template <int kCount>
struct Fragment {
  float of[kCount];
};

// The levels of the shard tree that a thread's local memory has room for; see TileTraits.
template <int kCount>
inline constexpr int kFragmentLevels = 768 / sizeof(Fragment<kCount>);

// Walks a range of K through two buffers of shared memory that take turns, so that one barrier to a
// slab is enough. deposit(buffer) fills one from the slabs, and multiply(buffer) reads it.
template <int kDepth, class XSlab, class WSlab, class Deposit, class Multiply>
SAMEBITS_DEVICE void walk(XSlab& x, WSlab& w, std::int64_t first, std::int64_t length,
                          Deposit deposit, Multiply multiply) {
  x.seek(first);
  w.seek(first);
  x.fetch(length);
  w.fetch(length);
  __syncthreads();  // the walk before has finished reading
  for (int buffer = 0; length > 0; buffer ^= 1) {
    deposit(buffer);
    __syncthreads();
    length -= kDepth;
    x.fetch(length);
    w.fetch(length);
    multiply(buffer);
  }
}

// Runs a tile's shards and stores their sum. chain(first, length) gives this thread's fragment for
// a range of K, and place(i) says where in the tile value i of a fragment lies, as (row, column).
template <int kCount, class Tile, class Chain, class Place>
SAMEBITS_DEVICE void sum_shards(const GemmProblem& p, const Tile& tile, Chain chain, Place place) {
  const auto for_each_inside = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [row, column] = place(i);
      if (tile.row + row < p.m && tile.column + column < p.n) {
        visit(i, tile.row + row, tile.column + column);
      }
    }
  };
  const auto round = [&](Fragment<kCount>& fragment) {
    with_float(p.out.dtype, [&](auto type) {
#pragma unroll
      for (float& value : fragment.of) value = arith::round_to<decltype(type)>(value);
    });
  };

  Fragment<kCount> stack[kFragmentLevels<kCount>];
  for (std::int64_t shard = 0;; ++shard) {
    Fragment<kCount> sum = chain(shard * p.shard_length(), p.shard_length());
    if (shard == 0 && p.joins() && !p.has_addend()) {
#pragma unroll
      for (float& value : sum.of) value = arith::join_addend(value, p.alpha, p.beta, 0.0F);
    } else if (shard == 0 && p.joins()) {
      with_float(p.addend.dtype, [&](auto type) {
        const auto* addend = static_cast<const decltype(type)*>(p.addend.data) +
                             tile.offsets.of[GemmProblem::kAddend];
        for_each_inside([&](int i, std::int64_t row, std::int64_t column) {
          sum.of[i] = arith::join_addend(sum.of[i], p.alpha, p.beta,
                                         arith::widen(addend[p.addend.at(row, column)]));
        });
      });
    }
    const arith::TreeStep step(shard, p.shards);
    for (int level = step.pending - 1;; --level) {
      round(sum);
      if (level < step.slot) break;
#pragma unroll
      for (int i = 0; i < kCount; ++i) sum.of[i] += stack[level].of[i];
    }
    if (shard + 1 < p.shards) {
      stack[step.slot] = sum;
      continue;
    }
    return with_float(p.out.dtype, [&](auto type) {
      auto* out = static_cast<decltype(type)*>(p.out.data) + tile.offsets.of[GemmProblem::kOut];
      for_each_inside([&](int i, std::int64_t row, std::int64_t column) {
        out[p.out.at(row, column)] = arith::narrow<decltype(type)>(sum.of[i]);
      });
    });
  }
}

}  // namespace samebits::gpu
