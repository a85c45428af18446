// Attention's two kinds of product, for a warpgroup's 64 rows. Their operands are rows of a Tile.
#pragma once

#include "arith/chain.h"
#include "cuda/sm90/attention/params.h"
#include "cuda/sm90/wgmma.cuh"

namespace samebits::gpu::attention {

// Has the compiler take registers as they are, for a product that will ignore them.
template <int kCount>
SAMEBITS_DEVICE void leave_unset(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "=f"(registers[i]));
}

// Of each row from `down` on, in a tile of kDownRows, with each row from `across` on.
template <class T, int kHeadSize, int kDownRows = kTileKeys, int kCount>
SAMEBITS_DEVICE void start_dot_products(float (&results)[kCount], const std::byte* down,
                                        const std::byte* across) {
  using Of = Instructions<2 * kCount>;
  using Step = std::conditional_t<std::is_same_v<T, arith::BFloat16>,
                                  typename Of::template BFloat16<gmma::Major::K>,
                                  typename Of::template Float16<gmma::Major::K>>;
  const Descriptor<kBlockRowBytes> left(down, 0);
  const Descriptor<kBlockRowBytes> right(across, 0);
#pragma unroll
  for (int step = 0; step < kHeadSize / arith::ChainRules<T>::kStep; ++step) {
    const auto offset = [&](int rows) {
      return step / kBlockSteps * rows * kBlockRowBytes + step % kBlockSteps * kStepBytes;
    };
    start_step<Step>(results, step > 0, (left + offset(kDownRows)).bits(),
                     (right + offset(kTileKeys)).bits());
  }
}

// The instruction whose left operand is in registers.
template <class T, int kWidth, gmma::Major kMajor>
using FromRegisters =
    std::conditional_t<std::is_same_v<T, arith::BFloat16>,
                       typename Instructions<kWidth>::template BFloat16FromRegisters<kMajor>,
                       typename Instructions<kWidth>::template Float16FromRegisters<kMajor>>;

// Of the rows from `first` on, in a tile of kRows. The weights are in pairs, where the first
// product left its results.
template <class T, int kRows = kTileKeys, int kCount, int kPairs>
SAMEBITS_DEVICE void start_weighted_sums(float (&sums)[kCount], std::uint32_t (&weights)[kPairs],
                                         const std::byte* first, bool resume) {
  using Step = FromRegisters<T, 2 * kCount, gmma::Major::MN>;
  const Descriptor<kBlockRowBytes> rows(first, kRows * kBlockRowBytes);
#pragma unroll
  for (int step = 0; step < kPairs / 4; ++step) {
    start_step<Step>(sums, step > 0 || resume, weights[4 * step], weights[4 * step + 1],
                     weights[4 * step + 2], weights[4 * step + 3],
                     (rows + step * arith::ChainRules<T>::kStep * kBlockRowBytes).bits());
  }
}

}  // namespace samebits::gpu::attention
