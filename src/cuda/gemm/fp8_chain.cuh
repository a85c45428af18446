// The chain of an FP8 product; see plain_chain.cuh. Each block of K is a chain of its own on the
// tensor cores, and is then added to `values`. Meanwhile they run the other consumer's.
#pragma once

#include "arith/quantization.h"
#include "cuda/gemm/scale_ring.cuh"
#include "cuda/gemm/wgmma.cuh"
#include "cuda/pack.cuh"

namespace samebits::gpu {

template <class Config>
class Fp8Chain {
 public:
  float values[Config::kWidth / 2] = {};

  SAMEBITS_DEVICE Fp8Chain(const WgmmaParams& params, const std::byte* shared, int warp)
      : p_(params),
        row_pair_(warp * kWarpRows / 2 + pair_row(0)),
        slot_(params.shared, shared),
        x_(shared + warp / kConsumerWarps * kConsumerRows * kBlockRowBytes, 0),
        w_(shared + kDepth * params.shared.x_rows * kBlockRowBytes, 0) {}

  template <class Released>
  SAMEBITS_DEVICE void start_stage(int offset, bool resume, Released released) {
    if (resume) join_blocks(kDepth, released);
    start_blocks(offset);
    if (resume) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = 0.0F;
  }

  SAMEBITS_DEVICE void finish() {
    // A block past the shard's end has no scales, and would turn a total of -0 into +0.
    join_blocks(kDepth - p_.blocks_per_shard % kDepth, [] {}, true);
  }

 private:
  static constexpr int kDepth = Config::kDepth;
  static constexpr int kCount = Config::kWidth / 2;
  static constexpr int kPanels = Config::kWidth / kScalePanel;
  static_assert(kDepth <= 2 && Config::kBlockK == arith::kFp8ChainLength);

  SAMEBITS_DEVICE void pin_parts() {
#pragma unroll
    for (int block = 0; block < kDepth; ++block) pin(parts_[block]);
  }

  SAMEBITS_DEVICE void start_blocks(int offset) {
    pin_parts();
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kDepth * kBlockSteps; ++i) {
      const int block = i % kDepth;
      const int step = i / kDepth;
      const auto x = x_ + offset + block * p_.shared.x_rows * kBlockRowBytes + step * kStepBytes;
      const auto w = w_ + offset + block * Config::kWBlockBytes + step * kStepBytes;
      start_step<typename Instructions<Config::kWidth>::E4M3>(parts_[block], step > 0, x.bits(),
                                                              w.bits());
    }
    cute::warpgroup_commit_batch();
  }

  // Waits for the stage that is running, and adds its first `blocks` to `values`.
  template <class Released>
  SAMEBITS_DEVICE void join_blocks(int blocks, Released released, bool is_last = false) {
    const auto join = [&](auto formula) {
      cute::warpgroup_wait<0>();
      pin_parts();
      released();
#pragma unroll
      for (int block = 0; block < kDepth; ++block) {
        if (block == 0 || block < blocks) formula(block, parts_[block]);
      }
    };
    if (p_.scaling == Scaling::kAtEnd) {
      join([&](int, const auto& part) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) values[i] += part[i];
      });
      if (is_last) {
        for_each_by_column(kDepth - 1, [&](int i, float of_x, float of_w) {
          values[i] = arith::scale_sum(values[i], of_x, of_w);
        });
      }
    } else if (p_.scaling == Scaling::kByPanel) {
      // These are few enough to fetch while the tensor cores still run.
      float2 of_x[kDepth];
      using Panels = Pack<float, round_up(kPanels, 4)>;
      Panels of_w[kDepth];
#pragma unroll
      for (int block = 0; block < kDepth; ++block) {
        of_x[block] = row_scales(block);
        of_w[block] = Panels::load_aligned(column_scales(block));
      }
      join([&](int block, const auto& part) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          values[i] = arith::join_scaled_chain(values[i], part[i],
                                               i / 2 % 2 == 0 ? of_x[block].x : of_x[block].y,
                                               of_w[block][i / 8]);
        }
      });
    } else {
      join([&](int block, const auto& part) {
        for_each_by_column(block, [&](int i, float of_x, float of_w) {
          values[i] = arith::join_scaled_chain(values[i], part[i], of_x, of_w);
        });
      });
    }
    slot_.advance(kDepth);
  }

  SAMEBITS_DEVICE float2 row_scales(int block) const { return slot_.at<float2>(block)[row_pair_]; }
  SAMEBITS_DEVICE const float* column_scales(int block) const {
    return slot_.at<float>(block) + row_words(p_.shared);
  }

  // Calls visit(i, x's scale, w's scale) for each value, where each column has a scale.
  template <class Visit>
  SAMEBITS_DEVICE void for_each_by_column(int block, Visit visit) const {
    const float2 of_x = row_scales(block);
    const float* own = column_scales(block) + threadIdx.x % 4 * 4;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto of_w = Pack<float>::load_aligned(own + panel * kScalePanel);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        visit(panel * 8 + i, i / 2 % 2 == 0 ? of_x.x : of_x.y, of_w[i / 4 * 2 + i % 2]);
    }
  }

  const WgmmaParams& p_;
  int row_pair_;
  ScaleSlot slot_;
  Descriptor<kBlockRowBytes> x_;
  Descriptor<kBlockRowBytes> w_;
  float parts_[kDepth][kCount] = {};
};

}  // namespace samebits::gpu
