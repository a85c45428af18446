// What the kernels that do without TMA share: a block's place in the output, loads of any strides
// and alignment, and the way from chains to stored results.
#pragma once

#include "arith/formulas.h"
#include "arith/quantization.h"
#include "arith/tree.h"
#include "core/dispatch.h"
#include "core/gemm_problem.h"
#include "cuda/common/groups.cuh"
#include "cuda/common/pack.cuh"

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

  // At least as many as the groups have.
  static std::int64_t count(const GroupedProblem& p) {
    const std::int64_t down =
        p.cuts_k ? p.groups.count * ceil_div(p.whole.m, kRows) : p.groups.most_tiles_down(kRows);
    return down * ceil_div(p.whole.n, kColumns);
  }

  // The product that this block works on, and its number among that product's blocks.
  template <class Problem>
  struct Share {
    Problem problem;
    unsigned block;
    bool exists;
  };

  SAMEBITS_DEVICE static Share<const GemmProblem&> share_of(const GemmProblem& p) {
    return {p, blockIdx.x, true};
  }

  SAMEBITS_DEVICE static Share<GemmProblem> share_of(const GroupedProblem& p) {
    const auto across = static_cast<unsigned>(ceil_div(p.whole.n, kColumns));
    GroupWalk walk;
    if (p.cuts_k) {
      const unsigned tiles = static_cast<unsigned>(ceil_div(p.whole.m, kRows)) * across;
      walk.group = static_cast<int>(blockIdx.x / tiles);
      walk.rows = p.groups.range(walk.group);
      walk.first_tile = walk.group * tiles;
    }
    const bool exists = p.cuts_k || walk.seek(p.groups, blockIdx.x, kRows, across);
    return {p.part(walk.group, walk.rows), blockIdx.x - walk.first_tile, exists};
  }

  SAMEBITS_DEVICE BlockTile(const GemmProblem& p, unsigned block) {
    constexpr unsigned kBand = 8;
    const auto down = static_cast<unsigned>(ceil_div(p.m, kRows));
    const auto across = static_cast<unsigned>(ceil_div(p.n, kColumns));
    offsets = p.batch.offsets(block / (down * across));
    unsigned index = block % (down * across);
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
      : matrix_(matrix),
        along_k_(matrix.column_stride == 1 || matrix.row_stride != 1),
        rows_(static_cast<int>(lesser(rows - first_row, kRows))),
        next_(static_cast<const T*>(matrix.data) + offset +
              matrix.at(first_row + place(0).x, place(0).y)) {}

  // To which of 16, 4 or fewer bytes all packs are aligned from here on. It is 0 unless they are
  // contiguous and the slab has all of its rows.
  SAMEBITS_DEVICE int alignment() const {
    if (rows_ < kRows || (along_k_ && matrix_.column_stride != 1)) return 0;
    const std::int64_t pitch = along_k_ ? matrix_.row_stride : matrix_.column_stride;
    const auto bits = reinterpret_cast<std::uintptr_t>(next_) | pitch * sizeof(T);
    return bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : 0;
  }

  // Takes the next kDepth of K, all of which is within the range and aligned to a Word.
  template <class Word>
  SAMEBITS_DEVICE void fetch_whole() {
    __builtin_assume(__isGlobal(next_));
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      packs_[i] = Pack<T>::template load_aligned<Word>(next_ + matrix_.at(i * kRowStep, 0));
    }
    next_ += matrix_.at(0, kDepth);
  }

  // Takes the next kDepth of K, or the `left` that are within the range. The rest is zero, and so
  // is what lies past the last row.
  SAMEBITS_DEVICE void fetch(std::int64_t left) {
    const int taken = static_cast<int>(greater(lesser(left, kDepth), 0));
    const auto [row, k] = place(0);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int rows = rows_ - row - i * kRowStep;
      packs_[i] =
          Pack<T>::load(next_ + matrix_.at(i * kRowStep, 0), along_k_ ? matrix_.column_stride : 1,
                        along_k_ ? (rows > 0 ? taken - k : 0) : (k < taken ? rows : 0));
    }
    next_ += matrix_.at(0, taken);
  }

  // Calls visit(row, k, value) for each value that this thread has.
  template <class Visit>
  SAMEBITS_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const auto [row, k] = place(i);
#pragma unroll
      for (int j = 0; j < kSize; ++j)
        visit(along_k_ ? row : row + j, along_k_ ? k + j : k, packs_[i][j]);
    }
  }

  // Writes each value to address(row, k). An aligned pack is contiguous there along K if kAlongK,
  // and otherwise along the rows.
  template <bool kAlongK, class Address>
  SAMEBITS_DEVICE void deposit(Address address) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const auto [row, k] = place(i);
      if (along_k_ == kAlongK) {
        packs_[i].store_aligned(address(row, k));
      } else {
#pragma unroll
        for (int j = 0; j < kSize; ++j)
          *address(kAlongK ? row + j : row, kAlongK ? k : k + j) = packs_[i][j];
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
    // Along rows, 16-bit packs are scattered into shared memory. A warp then takes only two side by
    // side, which spreads it over the banks.
    constexpr int kAbreast = sizeof(T) == 2 ? 2 : kRowStep / kSize;
    const unsigned strip = thread / (kAbreast * kDepth) * kAbreast + thread % kAbreast;
    const unsigned row = along_k_ ? thread / (kDepth / kSize) : strip * kSize;
    const unsigned k = along_k_ ? thread % (kDepth / kSize) * kSize : thread / kAbreast % kDepth;
    return make_int2(row + pack * kRowStep, k);
  }

  const Matrix<const void>& matrix_;
  bool along_k_;
  int rows_;
  const T* next_;
  Pack<T> packs_[kPacks];
};

// A Slab of MXFP8 weights, which is deposited in bf16.
template <int kRows, int kDepth, int kThreads>
class WideningSlab {
 public:
  SAMEBITS_DEVICE WideningSlab(const GemmProblem& problem, std::int64_t first_row)
      : p_(problem), first_row_(first_row), data_(problem.w, 0, first_row, problem.n) {}

  SAMEBITS_DEVICE int alignment() const { return data_.alignment(); }

  template <class Word>
  SAMEBITS_DEVICE void fetch_whole() {
    data_.template fetch_whole<Word>();
    first_k_ = end_k_;
    end_k_ += kDepth;
  }

  SAMEBITS_DEVICE void fetch(std::int64_t left) {
    data_.fetch(left);
    first_k_ = end_k_;
    end_k_ += greater(lesser(left, kDepth), 0);
  }

  // The zeros that pad the slab take the nearest value's scale. If that is NaN, so is the chain.
  template <bool kAlongK, class Address>
  SAMEBITS_DEVICE void deposit(Address address) const {
    using arith::BFloat16;
    data_.for_each([&](int row, int k, arith::E4M3 value) {
      const auto scale = p_.w_scales.at<arith::E8M0>(
          lesser(first_row_ + row, p_.n - 1), lesser(first_k_ + k, end_k_ - 1) >> kMxfp8Shift);
      *address(row, k) =
          arith::narrow<BFloat16>(arith::dequantize<BFloat16>(arith::widen(value), scale));
    });
  }

 private:
  const GemmProblem& p_;
  std::int64_t first_row_;
  std::int64_t first_k_ = 0;
  std::int64_t end_k_ = 0;
  Slab<arith::E4M3, kRows, kDepth, kThreads> data_;
};

template <int kCount>
struct Fragment {
  float of[kCount];
};

// The levels of the shard tree that a thread's local memory has room for; see TileTraits.
template <int kCount>
inline constexpr int kFragmentLevels = 768 / sizeof(Fragment<kCount>);

// Walks the next `length` of K through two buffers of shared memory that take turns, so that one
// barrier to a slab is enough. deposit(buffer) fills one from the slabs; multiply(buffer) reads it.
template <int kDepth, class XSlab, class WSlab, class Deposit, class Multiply>
SAMEBITS_DEVICE void walk(XSlab& x, WSlab& w, std::int64_t length, Deposit deposit,
                          Multiply multiply) {
  // A barrier too: the walk before has finished reading.
  const int alignment = lesser(x.alignment(), w.alignment());
  const bool takes_vectors = __syncthreads_and(alignment == 16);
  const bool takes_words = __syncthreads_and(alignment >= 4);
  int buffer = 0;
  const auto step = [&](auto fetch) {
    deposit(buffer);
    fetch(x);  // ahead of the barrier, or the compiler sinks the loads to where they are used
    fetch(w);
    __syncthreads();
    multiply(buffer);
    buffer ^= 1;
  };
  x.fetch(length);
  w.fetch(length);
  // Loops of their own keep the edges' many registers out of the usual cases.
  for (; takes_vectors && length >= 2 * kDepth; length -= kDepth)
    step([](auto& slab) { slab.template fetch_whole<uint4>(); });
  for (; takes_words && length >= 2 * kDepth; length -= kDepth)
    step([](auto& slab) { slab.template fetch_whole<std::uint32_t>(); });
  for (; length > 0; length -= kDepth) step([&](auto& slab) { slab.fetch(length - kDepth); });
}

// Runs a tile's shards and stores their sum. chain() gives this thread's fragment of the next
// shard, and place(i) says where in the tile value i of a fragment lies, as (row, column).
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
    Fragment<kCount> sum = chain();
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
