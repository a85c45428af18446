// The mma.sync instruction, whose step has wgmma's bits on Hopper.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "arith/pairs.cuh"

namespace samebits::gpu {

// One step of the chains of 16 rows by 8 columns. `sums` are this thread's four.
template <class T>
SAMEBITS_DEVICE void mma_step(float* sums, const std::uint32_t (&rows)[4], std::uint32_t first,
                              std::uint32_t second) {
  using Mma =
      std::conditional_t<std::is_same_v<T, arith::BFloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                         cute::SM80_16x8x16_F32F16F16F32_TN>;
  Mma::fma(sums[0], sums[1], sums[2], sums[3], rows[0], rows[1], rows[2], rows[3], first, second,
           sums[0], sums[1], sums[2], sums[3]);
}

}  // namespace samebits::gpu
