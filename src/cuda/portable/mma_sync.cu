// The product through mma.sync, for operands that TMA cannot address and for GPUs without wgmma.
// It walks the same chain, so on Hopper it gives the wgmma kernel's bits.
#include <cute/arch/copy_sm75.hpp>

#include "cuda/common/mma_sync.cuh"
#include "cuda/portable/block_tile.cuh"
#include "cuda/portable/gemm.h"

namespace samebits::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarpsAcross = 4;
constexpr int kWarpsDown = kThreads / 32 / kWarpsAcross;
constexpr int kStep = 16;

// 16 rows by one step of K, as four 8 x 8 matrices: down first, then along K.
struct Square {
  std::uint32_t of[4];

  template <class In>
  SAMEBITS_DEVICE Square(const In* corner, int pitch) {
    const In* row = corner + threadIdx.x % 16 * pitch + threadIdx.x % 32 / 16 * 8;
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), of[0], of[1],
                                  of[2], of[3]);
  }
};

// A thread's part of a tile.
template <int kTile>
struct Places {
  static constexpr int kDown = kTile / kWarpsDown / 16;
  static constexpr int kAcross = kTile / kWarpsAcross / 8;
  static constexpr int kCount = kDown * kAcross * 4;

  int warp_row = threadIdx.x / 32 / kWarpsAcross * kDown * 16;
  int warp_column = threadIdx.x / 32 % kWarpsAcross * kAcross * 8;

  // The row and the column of value i.
  SAMEBITS_DEVICE int2 operator()(int i) const {
    return make_int2(warp_row + i / 4 / kAcross * 16 + i / 2 % 2 * 8 + threadIdx.x % 32 / 4,
                     warp_column + i / 4 % kAcross * 8 + threadIdx.x % 4 * 2 + i % 2);
  }
};

// Calls use(chain), where chain() gives this thread's Fragment of the next shard.
template <class In, Format kFormat, int kTile, class Use>
SAMEBITS_DEVICE void with_chains(const GemmProblem& p, const BlockTile<kTile, kTile>& tile,
                                 Use use) {
  constexpr int kDepth = 4096 / kTile;
  constexpr int kPitch = kDepth + 8;  // eight rows then fall in eight different banks
  constexpr int kDown = Places<kTile>::kDown;
  constexpr int kAcross = Places<kTile>::kAcross;
  __shared__ alignas(16) In xs[2][kTile * kPitch];
  __shared__ alignas(16) In ws[2][kTile * kPitch];

  Slab<In, kTile, kDepth, kThreads> x(p.x, tile.offsets.of[GemmProblem::kX], tile.row, p.m);
  auto w = [&] {
    if constexpr (kFormat == Format::kMxfp8) {
      return WideningSlab<kTile, kDepth, kThreads>(p, tile.column);
    } else {
      return Slab<In, kTile, kDepth, kThreads>(p.w, tile.offsets.of[GemmProblem::kW], tile.column,
                                               p.n);
    }
  }();
  const Places<kTile> own;

  const auto deposit = [&](int buffer) {
    x.template deposit<true>([&](int row, int k) { return xs[buffer] + row * kPitch + k; });
    w.template deposit<true>([&](int row, int k) { return ws[buffer] + row * kPitch + k; });
  };
  use([&] {
    Fragment<Places<kTile>::kCount> total{};
    walk<kDepth>(x, w, p.shard_length(), deposit, [&](int buffer) {
#pragma unroll
      for (int step = 0; step < kDepth; step += kStep) {
#pragma unroll
        for (int across = 0; across < kAcross; across += 2) {
          const Square b(ws[buffer] + (own.warp_column + across * 8) * kPitch + step, kPitch);
#pragma unroll
          for (int down = 0; down < kDown; ++down) {
            const Square a(xs[buffer] + (own.warp_row + down * 16) * kPitch + step, kPitch);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
              mma_step<In>(total.of + (down * kAcross + across + half) * 4, a.of, b.of[half],
                           b.of[half + 2]);
            }
          }
        }
      }
    });
    return total;
  });
}

template <class In, int kTile, Format kFormat, class Problem>
__global__ void __launch_bounds__(kThreads, 2)
    mma_sync_gemm(const __grid_constant__ Problem whole) {
  constexpr int kCount = Places<kTile>::kCount;
  static_assert(1 << kFragmentLevels<kCount> >= square_tile_max_shards(kTile));
  const auto share = BlockTile<kTile, kTile>::share_of(whole);
  if (!share.exists) return;
  const GemmProblem& p = share.problem;
  const BlockTile<kTile, kTile> tile(p, share.block);
  with_chains<In, kFormat>(
      p, tile, [&](auto chain) { sum_shards<kCount>(p, tile, chain, Places<kTile>{}); });
}

// A block takes one tile of one group through all the sequences.
template <class In>
__global__ void __launch_bounds__(kThreads, 2)
    mma_sync_sequence_sums(const __grid_constant__ ProductTerms p) {
  constexpr int kCount = Places<kSmallTile>::kCount;
  const GemmProblem& whole = p.product.whole;
  const unsigned tiles = gridDim.x / p.product.groups.count;
  const int group = static_cast<int>(blockIdx.x / tiles);
  const BlockTile<kSmallTile, kSmallTile> tile(whole, blockIdx.x % tiles);
  auto rounded = p.sums.rounder();
  arith::Fixed totals[kCount] = {};
  for (int sequence = 0; sequence < p.spans.count; ++sequence) {
    const RowRange range = p.spans.range(group, sequence);
    if (range.size() == 0) continue;
    with_chains<In, Format::kPlain>(p.product.part(group, range), tile, [&](auto chain) {
      const Fragment<kCount> terms = chain();
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] += rounded(terms.of[i]);
    });
  }
  arith::Fixed* sums = p.sums.data + group * p.product.out_stride;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto [row, column] = Places<kSmallTile>{}(i);
    if (tile.row + row < whole.m && tile.column + column < whole.n) {
      sums[whole.out.at(tile.row + row, tile.column + column)] += totals[i];
    }
  }
  p.sums.report(rounded);
}

template <class In, int kTile, Format kFormat = Format::kPlain, class Problem>
Launch launch_of(const Problem& problem) {
  return {.kernel = reinterpret_cast<const void*>(mma_sync_gemm<In, kTile, kFormat, Problem>),
          .blocks = BlockTile<kTile, kTile>::count(problem),
          .threads = kThreads};
}

}  // namespace

void launch_mma_sync(const Gpu& gpu, const GemmProblem& problem, int tile, Stream stream) {
  const Launch launch = with_half(problem.x.dtype, [&](auto type) {
    using In = decltype(type);
    if (problem.format == Format::kMxfp8)
      return launch_of<arith::BFloat16, kSmallTile, Format::kMxfp8>(problem);
    return tile == kLargeTile ? launch_of<In, kLargeTile>(problem)
                              : launch_of<In, kSmallTile>(problem);
  });
  launch_kernel(gpu, "matmul", launch, stream, problem);
}

void launch_mma_sync(const Gpu& gpu, const GroupedProblem& problem, Stream stream) {
  const Launch launch = with_half(problem.whole.x.dtype, [&](auto type) {
    return launch_of<decltype(type), kSmallTile>(problem);
  });
  launch_kernel(gpu, "grouped_linear", launch, stream, problem);
}

void launch_mma_sync(const Gpu& gpu, const ProductTerms& problem, Stream stream) {
  const void* kernel = with_half(problem.product.whole.x.dtype, []<class In>(In) {
    return reinterpret_cast<const void*>(mma_sync_sequence_sums<In>);
  });
  launch_kernel(gpu, "add_products",
                {.kernel = kernel,
                 .blocks = BlockTile<kSmallTile, kSmallTile>::count(problem.product),
                 .threads = kThreads},
                stream, problem);
}

}  // namespace samebits::gpu
