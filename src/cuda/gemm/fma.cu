// The product in fp32: one FMA chain for each output, on the ordinary cores.
#include "cuda/gemm/block_tile.cuh"
#include "cuda/gemm/launchers.h"

namespace samebits::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kDepth = 16;
// The threads make a square of 16 x 16. Each has squares of 4 x 4 outputs, this far apart.
constexpr int kSpacing = 64;

template <int kTile>
__global__ void __launch_bounds__(kThreads, 2) fma_gemm(const __grid_constant__ GemmProblem p) {
  constexpr int kSide = kTile / 16;
  constexpr int kPitch = kTile + 4;
  static_assert(1 << kFragmentLevels<kSide * kSide> >= square_tile_max_shards(kTile));
  __shared__ alignas(16) float xs[2][kDepth * kPitch];
  __shared__ alignas(16) float ws[2][kDepth * kPitch];

  const BlockTile<kTile, kTile> tile(p);
  Slab<float, kTile, kDepth, kThreads> x(p.x, tile.offsets.of[GemmProblem::kX], tile.row, p.m);
  Slab<float, kTile, kDepth, kThreads> w(p.w, tile.offsets.of[GemmProblem::kW], tile.column, p.n);
  // A warp is 4 x 8 threads, and neighbours share a value, so most of its reads are broadcasts.
  const int lane = threadIdx.x % 32;
  const int row = (threadIdx.x / 64 * 4 + lane / 16 * 2 + lane % 2) * 4;
  const int column = (threadIdx.x / 32 % 2 * 8 + lane / 2 % 8) * 4;

  const auto deposit = [&](int buffer) {
    x.template deposit<1, kPitch>(xs[buffer]);
    w.template deposit<1, kPitch>(ws[buffer]);
  };
  const auto chain = [&](std::int64_t first, std::int64_t length) {
    Fragment<kSide * kSide> total{};
    walk<kDepth>(x, w, first, length, deposit, [&](int buffer) {
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        Pack<float> a[kSide / 4];
        Pack<float> b[kSide / 4];
#pragma unroll
        for (int i = 0; i < kSide / 4; ++i) {
          a[i] = Pack<float>::load_aligned(xs[buffer] + k * kPitch + i * kSpacing + row);
          b[i] = Pack<float>::load_aligned(ws[buffer] + k * kPitch + i * kSpacing + column);
        }
#pragma unroll
        for (int i = 0; i < kSide * kSide; ++i) {
          const int down = i / kSide;
          const int across = i % kSide;
          total.of[i] = fmaf(a[down / 4][down % 4], b[across / 4][across % 4], total.of[i]);
        }
      }
    });
#pragma unroll
    for (float& value : total.of) value += 0.0F;  // a zero is +0, whatever the padding did to it
    return total;
  };
  sum_shards<kSide * kSide>(p, tile, chain, [&](int i) {
    return make_int2(row + i / kSide / 4 * kSpacing + i / kSide % 4,
                     column + i % kSide / 4 * kSpacing + i % 4);
  });
}

template <int kTile>
Launch launch_of(const GemmProblem& problem) {
  return {.kernel = reinterpret_cast<const void*>(fma_gemm<kTile>),
          .blocks = BlockTile<kTile, kTile>::count(problem),
          .threads = kThreads};
}

}  // namespace

void launch_fma(const Gpu& gpu, const GemmProblem& problem, const GemmPlan& plan, Stream stream) {
  launch_kernel(
      gpu, "matmul",
      plan.width == kLargeTile ? launch_of<kLargeTile>(problem) : launch_of<kSmallTile>(problem),
      stream, problem);
}

}  // namespace samebits::gpu
