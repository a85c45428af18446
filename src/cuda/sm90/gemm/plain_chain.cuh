// A chain holds a consumer warpgroup's 64 rows of a tile in fp32 `values`, and advances them.
//
// start_stage(offset, resume, released) starts the steps of the stage at `offset`, in the order of
// K, and leaves some running. `resume` is false where a shard begins. It calls `released` as soon
// as the stage before has been read. finish() waits for the shard's `values`.
// specialize(body) calls `body` with any constants that start_stage may then take too, to resume.
//
// This one is for stages of bf16 or fp16.
#pragma once

#include "cuda/sm90/gemm/wgmma_params.h"
#include "cuda/sm90/wgmma.cuh"

namespace samebits::gpu {

template <class Config>
class PlainChain {
 public:
  float values[Config::kWidth / 2] = {};

  SAMEBITS_DEVICE PlainChain(const WgmmaParams& params, const std::byte* shared, int warp)
      : x_block_bytes_(params.shared.x_rows * kBlockRowBytes),
        x_(shared + warp / kConsumerWarps * kConsumerRows * kBlockRowBytes, 0),
        w_(shared + Config::kDepth * x_block_bytes_, kKMajor ? 0 : Config::kBlockK * kWRowBytes) {}

  template <class Body>
  SAMEBITS_DEVICE static void specialize(Body body) {
    body();
  }

  template <class Released>
  SAMEBITS_DEVICE void start_stage(int offset, bool resume, Released released) {
    constexpr int kWStepBytes = kKMajor ? kStepBytes : Config::kBlockK / kBlockSteps * kWRowBytes;
    constexpr int kXStepBytes = kXKMajor ? kStepBytes : kConsumerRows * kStepBytes;
    fence_registers(values);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < Config::kDepth * kBlockSteps; ++i) {
      const auto x = x_ + offset + i / kBlockSteps * x_block_bytes_ + i % kBlockSteps * kXStepBytes;
      const auto w =
          w_ + offset + i / kBlockSteps * Config::kWBlockBytes + i % kBlockSteps * kWStepBytes;
      start_step<Instruction>(values, resume || i > 0, x.bits(), w.bits());
      if (i + 1 ==
          Config::kDepth * kBlockSteps / 2) {  // with steps queued to keep the tensor cores busy
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        released();
      }
    }
    cute::warpgroup_commit_batch();
  }

  SAMEBITS_DEVICE void finish() {
    cute::warpgroup_wait<0>();
    fence_registers(values);
  }

 private:
  static constexpr bool kKMajor = Config::kMajor == Major::kK;
  static constexpr bool kXKMajor = Config::kMajor != Major::kMN;
  static constexpr auto kXMajor = kXKMajor ? gmma::Major::K : gmma::Major::MN;
  static constexpr auto kWMajor = kKMajor ? gmma::Major::K : gmma::Major::MN;
  static constexpr int kWRowBytes = kKMajor ? kBlockRowBytes : Config::kChunkColumns * 2;
  using Instruction =
      std::conditional_t<Config::kFormat != OperandFormat::kPlain ||
                             std::is_same_v<typename Config::Half, arith::BFloat16>,
                         typename Instructions<Config::kWidth>::template BFloat16<kWMajor, kXMajor>,
                         typename Instructions<Config::kWidth>::template Float16<kWMajor, kXMajor>>;

  int x_block_bytes_;
  Descriptor<kBlockRowBytes> x_;
  Descriptor<kWRowBytes> w_;
};

}  // namespace samebits::gpu
