// The FP8 product of operands that TMA cannot address. It has to be wgmma too: on Hopper, mma.sync
// sums e4m3 products in another way.
#include <cutlass/arch/barrier.h>

#include "arith/quantization.h"
#include "cuda/portable/block_tile.cuh"
#include "cuda/sm90/gemm/launch.h"
#include "cuda/sm90/wgmma.cuh"
#include "samebits/matmul.h"

namespace samebits::gpu {
namespace {

using arith::E4M3;

constexpr int kRows = kConsumerRows;
constexpr int kColumns = 32;  // any more would leave no room for the highest tree of shards
constexpr int kDepth = arith::kFp8ChainLength;
constexpr int kCount = kColumns / 2;
static_assert(1 << kFragmentLevels<kCount> >= kMaxShards);

// Where TMA would have put it.
SAMEBITS_DEVICE E4M3* swizzled(E4M3* block, int row, int k) {
  return block + row * kDepth + (k ^ row % 8 * 16);
}

template <class Problem>
__global__ void __launch_bounds__(kWarpgroupThreads)
    strided_fp8_gemm(const __grid_constant__ Problem whole) {
  __shared__ alignas(1024) E4M3 xs[2][kRows * kDepth];
  __shared__ alignas(1024) E4M3 ws[2][kColumns * kDepth];

  const auto share = BlockTile<kRows, kColumns>::share_of(whole);
  if (!share.exists) return;
  const GemmProblem& p = share.problem;
  const BlockTile<kRows, kColumns> tile(p, share.block);
  Slab<E4M3, kRows, kDepth, kWarpgroupThreads> x(p.x, tile.offsets.of[GemmProblem::kX], tile.row,
                                                 p.m);
  Slab<E4M3, kColumns, kDepth, kWarpgroupThreads> w(p.w, tile.offsets.of[GemmProblem::kW],
                                                    tile.column, p.n);
  const auto place = [](int i) {
    return make_int2(threadIdx.x / 32 * kWarpRows + pair_row(i / 2), pair_column(i / 2) + i % 2);
  };
  // Calls visit(i, x's scale, w's scale) for each value of a fragment.
  const auto for_each_scaled = [&](std::int64_t group, auto visit) {
    const Scales x_scales = p.x_scales_of(tile.offsets);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      visit(i, x_scales.at<float>(lesser(tile.row + place(i).x, p.m - 1), group),
            p.w_scales.at<float>(lesser(tile.column + place(i).y, p.n - 1), group));
    }
  };

  const auto deposit = [&](int buffer) {
    x.deposit<true>([&](int row, int k) { return swizzled(xs[buffer], row, k); });
    w.deposit<true>([&](int row, int k) { return swizzled(ws[buffer], row, k); });
    cutlass::arch::fence_view_async_shared();
  };
  const auto chain_of = [&](int buffer, float (&part)[kCount]) {
    const Descriptor<kBlockRowBytes> x_block(reinterpret_cast<const std::byte*>(xs[buffer]), 0);
    const Descriptor<kBlockRowBytes> w_block(reinterpret_cast<const std::byte*>(ws[buffer]), 0);
    fence_registers(part);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kBlockSteps; ++step) {
      start_step<Instructions<kColumns>::E4M3>(part, step > 0, (x_block + step * kStepBytes).bits(),
                                               (w_block + step * kStepBytes).bits());
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    fence_registers(part);
  };
  std::int64_t group = 0;  // where there are groups, shards are whole ones
  const auto shard_sum = [&] {
    Fragment<kCount> total{};
    walk<kDepth>(x, w, p.shard_length(), deposit, [&](int buffer) {
      float part[kCount] = {};
      chain_of(buffer, part);
      if (p.scales_each_chain) {
        for_each_scaled(group++, [&](int i, float of_x, float of_w) {
          total.of[i] =
              arith::join_scaled_chain(total.of[i], part[i], arith::chain_scale(of_x, of_w));
        });
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) total.of[i] += part[i];
      }
    });
    if (!p.scales_each_chain) {
      for_each_scaled(0, [&](int i, float of_x, float of_w) {
        total.of[i] = arith::scale_sum(total.of[i], of_x, of_w);
      });
    }
    return total;
  };
  sum_shards<kCount>(p, tile, shard_sum, place);
}

template <class Problem>
void launch(const Gpu& gpu, std::string_view op, const Problem& problem, Stream stream) {
  launch_kernel(gpu, op,
                {.kernel = reinterpret_cast<const void*>(strided_fp8_gemm<Problem>),
                 .blocks = BlockTile<kRows, kColumns>::count(problem),
                 .threads = kWarpgroupThreads},
                stream, problem);
}

}  // namespace

void launch_strided_fp8(const Gpu& gpu, const GemmProblem& problem, Stream stream) {
  launch(gpu, "linear", problem, stream);
}

void launch_strided_fp8(const Gpu& gpu, const GroupedProblem& problem, Stream stream) {
  launch(gpu, "grouped_linear", problem, stream);
}

}  // namespace samebits::gpu
