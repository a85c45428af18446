// The chain of an MXFP8 product; see plain_chain.cuh. The weights are the tile's rows, since wgmma
// can take those from registers. They are widened there half a stage at a time, while the tensor
// cores run the half before.
//
// A thread's part of a step is pairs 0 and 4 of its 8, or 1 and 5 and so on, but ldmatrix hands it
// pairs 0 and 1, or 2 and 3. A step's sum is exact and so has no order: the weights stay as they
// come, and the activations were interleaved to match when they were widened.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "arith/mxfp8_words.cuh"
#include "cuda/sm90/gemm/scale_ring.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace samebits::gpu {

template <class Config>
class WideningChain {
 public:
  float values[Config::kWidth / 2] = {};

  SAMEBITS_DEVICE WideningChain(const WgmmaParams& params, std::byte* shared, int warp)
      : p_(params),
        slot_(ScaleSlot<Config>::of_warp(params.shared, shared, warp)),
        x_(shared),
        w_(shared + kDepth * params.shared.x_rows * kRowBytes, 0) {
    // Each lane says where 16 bytes of a row are, under the swizzle of 64 bytes.
    const int row = warp * kWarpRows + threadIdx.x % 16;
    x_place_ = row * kRowBytes + (threadIdx.x % 32 / 16 ^ row / 2 % 4) * 16;
  }

  template <class Body>
  SAMEBITS_DEVICE static void specialize(Body body) {
    body();
  }

  template <class Released>
  SAMEBITS_DEVICE void start_stage(int offset, bool resume, Released released) {
    // A word has the scales of two blocks. Shards start at one, and so does a stage of two.
    const int shift = kDepth == 1 ? 16 * slot_.block_within_slot() : 0;
    const std::uint32_t scales[] = {*slot_.template of_row<std::uint32_t>(0) >> shift,
                                    *slot_.template of_row<std::uint32_t>(8) >> shift};
    slot_.advance(kDepth);
    std::uint32_t words[2][kDepth][4];  // for a group: two steps of two rows, the rows innermost
#pragma unroll
    for (int group = 0; group < 2 * kDepth; ++group) {
      const std::byte* from = x_ + offset + group / 2 * p_.shared.x_rows * kRowBytes +
                              (x_place_ ^ group % 2 * kMxfp8Columns);
      auto& to = words[group / kDepth][group % kDepth];
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(from), to[0], to[1],
                                    to[2], to[3]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      std::uint32_t wide[4 * kHalfSteps];
      widen(wide, words[half], scales, half * kDepth);
      fence_registers(wide);
      // For all steps, since nothing less lets the assembler use their registers again.
      cute::warpgroup_wait<0>();
      fence_registers(values);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kHalfSteps; ++i) {
        const int step = half * kHalfSteps + i;
        const auto w = w_ + offset + step / kBlockSteps * Config::kWBlockBytes +
                       step % kBlockSteps * kStepBytes;
        const std::uint32_t* x = wide + 4 * i;
        start_step<
            typename Instructions<Config::kWidth>::template BFloat16FromRegisters<gmma::Major::K>>(
            values, resume || step > 0, x[0], x[1], x[2], x[3], w.bits());
      }
      cute::warpgroup_commit_batch();
      if (half == 0) released();
    }
  }

  SAMEBITS_DEVICE void finish() {
    cute::warpgroup_wait<0>();
    fence_registers(values);
  }

 private:
  static constexpr int kDepth = Config::kDepth;
  static constexpr int kRowBytes = Config::kTraits.x_row_bytes();
  static constexpr int kHalfSteps = kDepth * kBlockSteps / 2;
  static_assert(kDepth <= 2);

  SAMEBITS_DEVICE static void widen(std::uint32_t (&wide)[4 * kHalfSteps],
                                    const std::uint32_t (&words)[kDepth][4],
                                    const std::uint32_t (&scales)[2], int first_group) {
    const auto widen_each = [&](auto formula) {
#pragma unroll
      for (int i = 0; i < 4 * kDepth; ++i) {
        const uint2 pairs = formula(words[i / 4][i % 4], scales[i % 2], first_group + i / 4);
        wide[i / 2 * 4 + i % 2] = pairs.x;
        wide[i / 2 * 4 + i % 2 + 2] = pairs.y;
      }
    };
    arith::OrdinaryWords ordinary;
    ordinary.note_scales(scales[0] | scales[1]);
    widen_each([&](std::uint32_t word, std::uint32_t four_scales, int group) {
      return ordinary.widen(word, four_scales, group);
    });
    if (__builtin_expect(!__all_sync(~0U, ordinary.all_were()), false))
      widen_each([](auto... arguments) { return arith::widen_any_word(arguments...); });
  }

  const WgmmaParams& p_;
  ScaleSlot<Config> slot_;
  const std::byte* x_;
  int x_place_;
  Descriptor<kBlockRowBytes> w_;
};

}  // namespace samebits::gpu
