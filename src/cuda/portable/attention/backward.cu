// The backward pass in teams, by mma.sync.
#include "cuda/attention/backward/teams.cuh"
#include "cuda/portable/attention/launch.h"

namespace samebits::gpu::attention::portable {
namespace {

template <class Config>
struct MmaSyncProducts {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kSteps = kHeadSize / kStep;
  static constexpr int kBands = backward::bands_for(kHeadSize);
  static constexpr int kStreamed = kBands * kStep;  // as shared memory allows
  static constexpr bool kIsWarpwise = true;

  SAMEBITS_DEVICE static void publish() {}

  SAMEBITS_DEVICE static void dot_products(float (&values)[kBands][kStreamed / 2],
                                           const Fragment (&held)[kBands][kSteps],
                                           Tile<kHeadSize, kStreamed>& tile) {
    const Fragments<Role::kAcross, kStreamed> across(tile);
#pragma unroll
    for (int i = 0; i < kBands * kStreamed / 2; ++i) values[i % kBands][i / kBands] = 0.0F;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int row = 0; row < kStreamed; row += kStep) {
        const Fragment rows = across(row, step);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          add_step<T>(values[band] + row / 2, held[band][step], rows);
        }
      }
    }
  }

  SAMEBITS_DEVICE static void add_sums(float (&totals)[kBands][kHeadSize / 2],
                                       const Fragment (&factors)[kBands][kStreamed / kStep],
                                       Tile<kHeadSize, kStreamed>& tile) {
    const Fragments<Role::kWeighed, kStreamed> weighed(tile);
#pragma unroll
    for (int row = 0; row < kStreamed; row += kStep) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Fragment rows = weighed(row, step);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          add_step<T>(totals[band] + step * kStep / 2, factors[band][row / kStep], rows);
        }
      }
    }
  }
};

}  // namespace

void launch(const Gpu& gpu, const backward::Work& work, Stream stream) {
  backward::launch_teams<MmaSyncProducts, kSharedMemory>(gpu, work, stream);
}

}  // namespace samebits::gpu::attention::portable
