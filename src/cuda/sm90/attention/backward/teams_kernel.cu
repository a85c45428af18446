// The backward pass in teams, by wgmma. A team is a warpgroup.
#include <cutlass/arch/barrier.h>

#include "cuda/attention/backward/teams.cuh"
#include "cuda/sm90/attention/backward/launch.h"
#include "cuda/sm90/attention/products.cuh"

namespace samebits::gpu::attention::backward {
namespace {

template <class Config>
struct WgmmaProducts {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kSteps = kHeadSize / kStep;
  static constexpr int kBands = bands_for(kHeadSize);
  static constexpr int kStreamed = 32;  // as the registers allow
  static constexpr bool kIsWarpwise = false;

  // wgmma does not read as cp.async wrote.
  SAMEBITS_DEVICE static void publish() { cutlass::arch::fence_view_async_shared(); }

  SAMEBITS_DEVICE static void dot_products(float (&values)[kBands][kStreamed / 2],
                                           Fragment (&held)[kBands][kSteps],
                                           const Tile<kHeadSize, kStreamed>& tile) {
    const Descriptor<kPanelRowBytes> rows(tile.bytes, 0);
#pragma unroll
    for (int band = 0; band < kBands; ++band) leave_unset(values[band]);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kSteps * kBands; ++i) {
      const int step = i / kBands;
      const auto& own = held[i % kBands][step].pairs;
      const int offset = step / kPanelSteps * tile.kPanelBytes + step % kPanelSteps * kStepBytes;
      start_step<FromRegisters<T, kStreamed, gmma::Major::K>>(
          values[i % kBands], step > 0, own[0], own[1], own[2], own[3], (rows + offset).bits());
    }
    finish(values);
  }

  SAMEBITS_DEVICE static void add_sums(float (&totals)[kBands][kHeadSize / 2],
                                       Fragment (&factors)[kBands][kStreamed / kStep],
                                       const Tile<kHeadSize, kStreamed>& tile) {
    constexpr int kTileSteps = kStreamed / kStep;
#pragma unroll
    for (int i = 0; i < kBands * kTileSteps; ++i) {
      fence_registers(totals[i % kBands]);
      fence_registers(factors[i % kBands][i / kBands].pairs);
    }
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kBands * kTileSteps; ++i) {
      start_weighted_sums<T, kStreamed>(totals[i % kBands], factors[i % kBands][i / kBands].pairs,
                                        tile.bytes + i / kBands * kStep * kPanelRowBytes, true);
    }
    finish(totals);
  }

  template <int kCount>
  SAMEBITS_DEVICE static void finish(float (&results)[kBands][kCount]) {
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int band = 0; band < kBands; ++band) fence_registers(results[band]);
  }
};

}  // namespace

void launch_in_teams(const Gpu& gpu, const Work& work, Stream stream) {
  launch_teams<WgmmaProducts, 227 << 10>(gpu, work, stream);
}

}  // namespace samebits::gpu::attention::backward
