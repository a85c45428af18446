// The product in fp32: one FMA chain for each output, on the ordinary cores.
#include "cuda/portable/block_tile.cuh"
#include "cuda/portable/gemm.h"

namespace samebits::gpu {
namespace {

constexpr int kDepth = 16;
constexpr int kThreadsDown = 16;
constexpr int kThreadsAcross = 16;
constexpr int kThreads = kThreadsDown * kThreadsAcross;

// A thread has squares of 4 x 4 outputs, as far apart as all the threads' squares together reach.
template <int kTile, class Problem>
__global__ void __launch_bounds__(kThreads, 2) fma_gemm(const __grid_constant__ Problem whole) {
  constexpr int kRows = kTile / kThreadsDown;
  constexpr int kColumns = kTile / kThreadsAcross;
  constexpr int kPitch = kTile + 4;
  static_assert(1 << kFragmentLevels<kRows * kColumns> >= square_tile_max_shards(kTile));
  __shared__ alignas(16) float xs[2][kDepth * kPitch];
  __shared__ alignas(16) float ws[2][kDepth * kPitch];

  const auto share = BlockTile<kTile, kTile>::share_of(whole);
  if (!share.exists) return;
  const GemmProblem& p = share.problem;
  const BlockTile<kTile, kTile> tile(p, share.block);
  Slab<float, kTile, kDepth, kThreads> x(p.x, tile.offsets.of[GemmProblem::kX], tile.row, p.m);
  Slab<float, kTile, kDepth, kThreads> w(p.w, tile.offsets.of[GemmProblem::kW], tile.column, p.n);
  // A warp is 4 x 8 threads, and neighbours share a value, so most of its reads are broadcasts.
  const int lane = threadIdx.x % 32;
  const int row = (threadIdx.x / 64 * 4 + lane / 16 * 2 + lane % 2) * 4;
  const int column = (threadIdx.x / 32 % 2 * 8 + lane / 2 % 8) * 4;

  const auto deposit = [&](int buffer) {
    x.template deposit<false>([&](int down, int k) { return xs[buffer] + k * kPitch + down; });
    w.template deposit<false>([&](int across, int k) { return ws[buffer] + k * kPitch + across; });
  };
  const auto chain = [&] {
    Fragment<kRows * kColumns> total{};
    walk<kDepth>(x, w, p.shard_length(), deposit, [&](int buffer) {
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        Pack<float> a[kRows / 4];
        Pack<float> b[kColumns / 4];
#pragma unroll
        for (int i = 0; i < kRows / 4; ++i) {
          a[i] = Pack<float>::load_aligned(xs[buffer] + k * kPitch + i * 4 * kThreadsDown + row);
        }
#pragma unroll
        for (int i = 0; i < kColumns / 4; ++i) {
          b[i] =
              Pack<float>::load_aligned(ws[buffer] + k * kPitch + i * 4 * kThreadsAcross + column);
        }
#pragma unroll
        for (int i = 0; i < kRows * kColumns; ++i) {
          // Back and forth, so that every FMA reuses an operand of the one before.
          const int down = i / kColumns;
          const int across = down % 2 == 0 ? i % kColumns : kColumns - 1 - i % kColumns;
          float& sum = total.of[down * kColumns + across];
          sum = fmaf(a[down / 4][down % 4], b[across / 4][across % 4], sum);
        }
      }
    });
#pragma unroll
    for (float& value : total.of) value += 0.0F;  // a zero is +0, whatever the padding did to it
    return total;
  };
  sum_shards<kRows * kColumns>(p, tile, chain, [&](int i) {
    const int down = i / kColumns;
    const int across = i % kColumns;
    return make_int2(row + down / 4 * 4 * kThreadsDown + down % 4,
                     column + across / 4 * 4 * kThreadsAcross + across % 4);
  });
}

template <int kTile, class Problem>
Launch launch_of(const Problem& problem) {
  return {.kernel = reinterpret_cast<const void*>(fma_gemm<kTile, Problem>),
          .blocks = BlockTile<kTile, kTile>::count(problem),
          .threads = kThreads};
}

}  // namespace

void launch_fma(const Gpu& gpu, const GemmProblem& problem, int tile, Stream stream) {
  launch_kernel(
      gpu, "matmul",
      tile == kLargeTile ? launch_of<kLargeTile>(problem) : launch_of<kSmallTile>(problem), stream,
      problem);
}

void launch_fma(const Gpu& gpu, const GroupedProblem& problem, Stream stream) {
  launch_kernel(gpu, "grouped_linear", launch_of<kSmallTile>(problem), stream, problem);
}

}  // namespace samebits::gpu
