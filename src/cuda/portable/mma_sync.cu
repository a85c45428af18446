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

template <class In, int kTile, Format kFormat, class Problem>
__global__ void __launch_bounds__(kThreads, 2)
    mma_sync_gemm(const __grid_constant__ Problem whole) {
  constexpr int kDepth = 4096 / kTile;
  constexpr int kPitch = kDepth + 8;  // eight rows then fall in eight different banks
  constexpr int kDown = kTile / kWarpsDown / 16;
  constexpr int kAcross = kTile / kWarpsAcross / 8;
  constexpr int kCount = kDown * kAcross * 4;
  static_assert(1 << kFragmentLevels<kCount> >= square_tile_max_shards(kTile));
  __shared__ alignas(16) In xs[2][kTile * kPitch];
  __shared__ alignas(16) In ws[2][kTile * kPitch];

  const auto share = BlockTile<kTile, kTile>::share_of(whole);
  if (!share.exists) return;
  const GemmProblem& p = share.problem;
  const BlockTile<kTile, kTile> tile(p, share.block);
  Slab<In, kTile, kDepth, kThreads> x(p.x, tile.offsets.of[GemmProblem::kX], tile.row, p.m);
  auto w = [&] {
    if constexpr (kFormat == Format::kMxfp8) {
      return WideningSlab<kTile, kDepth, kThreads>(p, tile.column);
    } else {
      return Slab<In, kTile, kDepth, kThreads>(p.w, tile.offsets.of[GemmProblem::kW], tile.column,
                                               p.n);
    }
  }();
  const int warp_row = threadIdx.x / 32 / kWarpsAcross * kDown * 16;
  const int warp_column = threadIdx.x / 32 % kWarpsAcross * kAcross * 8;

  const auto deposit = [&](int buffer) {
    x.template deposit<true>([&](int row, int k) { return xs[buffer] + row * kPitch + k; });
    w.template deposit<true>([&](int row, int k) { return ws[buffer] + row * kPitch + k; });
  };
  const auto chain = [&] {
    Fragment<kCount> total{};
    walk<kDepth>(x, w, p.shard_length(), deposit, [&](int buffer) {
#pragma unroll
      for (int step = 0; step < kDepth; step += kStep) {
#pragma unroll
        for (int across = 0; across < kAcross; across += 2) {
          const Square b(ws[buffer] + (warp_column + across * 8) * kPitch + step, kPitch);
#pragma unroll
          for (int down = 0; down < kDown; ++down) {
            const Square a(xs[buffer] + (warp_row + down * 16) * kPitch + step, kPitch);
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
  };
  sum_shards<kCount>(p, tile, chain, [&](int i) {
    return make_int2(warp_row + i / 4 / kAcross * 16 + i / 2 % 2 * 8 + threadIdx.x % 32 / 4,
                     warp_column + i / 4 % kAcross * 8 + threadIdx.x % 4 * 2 + i % 2);
  });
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

}  // namespace samebits::gpu
