// The chain of an FP8 product; see plain_chain.cuh. Each block of K is a chain of its own on the
// tensor cores, and is then added to `values`. Meanwhile they run the other consumer's.
#pragma once

#include "arith/quantization.h"
#include "cuda/common/pack.cuh"
#include "cuda/sm90/gemm/scale_ring.cuh"
#include "cuda/sm90/gemm/turns.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace samebits::gpu {

template <class Config>
class Fp8Chain {
 public:
  float values[Config::kWidth / 2] = {};

  SAMEBITS_DEVICE Fp8Chain(const WgmmaParams& params, std::byte* shared, int warp)
      : p_(params),
        turns_(params.tiling.consumers, warp),
        slot_(ScaleSlot<Config>::of_warp(params.shared, shared, warp)),
        x_(shared + warp / kConsumerWarps * kConsumerRows * kBlockRowBytes, 0),
        w_(shared + kDepth * params.shared.x_rows * kBlockRowBytes, 0) {}

  // Calls body(the scaling, as a constant). A consumer's every instruction keeps the tensor cores
  // waiting, so the inner loop must not ask which it is.
  template <class Body>
  SAMEBITS_DEVICE void specialize(Body body) const {
    if (p_.scaling == Scaling::kAtEnd) {
      body(std::integral_constant<Scaling, Scaling::kAtEnd>{});
    } else if (p_.scaling == Scaling::kByPanel) {
      body(std::integral_constant<Scaling, Scaling::kByPanel>{});
    } else {
      body(std::integral_constant<Scaling, Scaling::kByColumn>{});
    }
  }

  template <class Released>
  SAMEBITS_DEVICE void start_stage(int offset, bool resume, Released released) {
    if (resume) {
      wait();
      released();
      specialize([&](auto scaling) { join<scaling>(kDepth); });
      slot_.advance(kDepth);
    }
    start_blocks(offset);
    if (p_.scaling == Scaling::kByPanel) multiply(panel_scales(0));
    if (resume) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = 0.0F;
  }

  template <class Released, Scaling kScaling>
  SAMEBITS_DEVICE void start_stage(int offset, bool, Released released,
                                   std::integral_constant<Scaling, kScaling>) {
    // Read early: between two steps, a read would hold the second up.
    const auto next = kScaling == Scaling::kByPanel ? panel_scales(kDepth) : PanelScales{};
    wait();
    join<kScaling>(kDepth);
    start_blocks(offset);
    released();
    slot_.advance(kDepth);
    if constexpr (kScaling == Scaling::kByPanel) multiply(next);
  }

  SAMEBITS_DEVICE void finish() {
    wait();
    // A block past the shard's end has no scales, and would turn a total of -0 into +0.
    specialize([&](auto scaling) { join<scaling>(kDepth - p_.blocks_per_shard % kDepth); });
    if (p_.scaling == Scaling::kAtEnd) {
      for_each_by_column(kDepth - 1, [&](int i, float of_x, float of_w) {
        values[i] = arith::scale_sum(values[i], of_x, of_w);
      });
    }
    slot_.advance(kDepth);
  }

 private:
  static constexpr int kDepth = Config::kDepth;
  static constexpr int kCount = Config::kWidth / 2;
  static constexpr int kPanels = Config::kWidth / panel_columns(Config::kWidth);
  static_assert(kDepth <= 2 && Config::kBlockK == arith::kFp8ChainLength);

  using Panels = Pack<float, column_words(Config::kWidth, Scaling::kByPanel)>;
  struct PanelScales {
    float2 of_x[kDepth];
    Panels of_w[kDepth];
  };

  SAMEBITS_DEVICE void pin_parts() {
#pragma unroll
    for (int block = 0; block < kDepth; ++block) fence_registers(parts_[block]);
  }

  SAMEBITS_DEVICE void start_blocks(int offset) {
    pin_parts();
    turns_.wait();
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kDepth * kBlockSteps; ++i) {
      const int block = i % kDepth;
      const int step = i / kDepth;
      const auto x = x_ + offset + block * p_.shared.x_rows * kBlockRowBytes + step * kStepBytes;
      const auto w = w_ + offset + block * Config::kWBlockBytes + step * kStepBytes;
      start_step<typename Instructions<Config::kWidth>::E4M3>(parts_[block], step > 0, x.bits(),
                                                              w.bits());
      // Early, so that the other's first step is there in time.
      if (i + 1 == kDepth * kBlockSteps / 2) turns_.pass();
    }
    cute::warpgroup_commit_batch();
  }

  SAMEBITS_DEVICE void wait() {
    cute::warpgroup_wait<0>();
    pin_parts();
  }

  SAMEBITS_DEVICE float2 row_scales(int ahead) const {
    return {*slot_.template of_row<float>(0, ahead), *slot_.template of_row<float>(8, ahead)};
  }

  // Those of the stage that is `ahead` slots on.
  SAMEBITS_DEVICE PanelScales panel_scales(int ahead) const {
    PanelScales scales;
#pragma unroll
    for (int block = 0; block < kDepth; ++block) {
      scales.of_x[block] = row_scales(ahead + block);
      scales.of_w[block] = Panels::load_aligned(slot_.of_columns(ahead + block));
    }
    return scales;
  }

  SAMEBITS_DEVICE void multiply(const PanelScales& scales) {
#pragma unroll
    for (int block = 0; block < kDepth; ++block) {
      const float2 of_x = scales.of_x[block];
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i)
        factors_[block][i] =
            arith::chain_scale(i % 2 == 0 ? of_x.x : of_x.y, scales.of_w[block][i / 2]);
    }
  }

  // Adds the first `blocks` of the stage that has ended to `values`.
  template <Scaling kScaling>
  SAMEBITS_DEVICE void join(int blocks) {
#pragma unroll
    for (int block = 0; block < kDepth; ++block) {
      if (block > 0 && block >= blocks) continue;
      const auto& part = parts_[block];
      if constexpr (kScaling == Scaling::kByColumn) {
        for_each_by_column(block, [&](int i, float of_x, float of_w) {
          values[i] = arith::join_scaled_chain(values[i], part[i], arith::chain_scale(of_x, of_w));
        });
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          values[i] = kScaling == Scaling::kAtEnd
                          ? values[i] + part[i]
                          : arith::join_scaled_chain(
                                values[i], part[i],
                                factors_[block][i / (kCount / kPanels) * 2 + i / 2 % 2]);
        }
      }
    }
  }

  // Calls visit(i, x's scale, w's scale) for each value, where each column has a scale.
  template <class Visit>
  SAMEBITS_DEVICE void for_each_by_column(int block, Visit visit) const {
    const float2 of_x = row_scales(block);
    const float* own = slot_.of_columns(block) + threadIdx.x % 4 * 4;
#pragma unroll
    for (int run = 0; run < Config::kWidth / 16; ++run) {
      const auto of_w = Pack<float>::load_aligned(own + run * 16);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        visit(run * 8 + i, i / 2 % 2 == 0 ? of_x.x : of_x.y, of_w[i / 4 * 2 + i % 2]);
    }
  }

  const WgmmaParams& p_;
  Alternation turns_;
  ScaleSlot<Config> slot_;
  Descriptor<kBlockRowBytes> x_;
  Descriptor<kBlockRowBytes> w_;
  float parts_[kDepth][kCount] = {};
  float factors_[kDepth][2 * kPanels] = {};  // if by panel: for each panel, of each of two rows
};

}  // namespace samebits::gpu
