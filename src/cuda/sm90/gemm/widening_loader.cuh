// MXFP8 weights as a tile's columns: the producer warps read them from memory, and write them to
// the stage in bf16, where TMA would have put them. Then the plain chain runs.
//
// That takes more of shared memory's bandwidth than WideningChain does. But a tile can have few
// weights, and many warps widen for one chain, which is what a product of few rows needs.
#pragma once

#include <cutlass/arch/barrier.h>

#include "arith/mxfp8_words.cuh"
#include "cuda/sm90/gemm/schedule.cuh"

namespace samebits::gpu {

// One stage's weights, on their way through a warp's registers.
template <class Config>
class WideningLoader {
 public:
  SAMEBITS_DEVICE WideningLoader(const WgmmaParams& params, const typename Config::Cursor& cursor,
                                 int first_shard)
      : p_(&params) {
    // A lane has one step of each of its rows. Eight lanes together touch every bank once.
    const int lane = threadIdx.x % 32;
    const int block = lane / 8 % kDepth;
    const int row = lane / (8 * kDepth) * 2 + lane / 4 % 2;
    const int within_shard = ((cursor.stage * kDepth + block) * kBlockSteps + lane % 4) * kStep;
    const int k = (first_shard + cursor.shard) * p_->shard_length + within_shard;
    const std::int64_t first_row = cursor.tile.column + row;
    rows_left_ = cursor.exists() && within_shard < p_->shard_length
                     ? p_->n - static_cast<int>(first_row)
                     : 0;
    data_ =
        static_cast<const std::uint8_t*>(p_->weights.data) + first_row * p_->weights.row_stride + k;
    scales_ = reinterpret_cast<const std::uint8_t*>(p_->w_scales.data) +
              first_row * p_->w_scales.row_stride +
              std::int64_t{k >> kMxfp8Shift} * p_->w_scales.group_stride;
    place_ = (kDepth * p_->shared.x_rows + block * Config::kWidth + row) * kBlockRowBytes +
             (lane % 4 * 2 ^ row) * 16;
  }

  // Starts them on their way to L2, which is safe even while another kernel writes them.
  SAMEBITS_DEVICE void prefetch() const {
    for (int row = 0; row < lesser(rows_left_, Config::kWidth); row += kRowsAtOnce) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(data_ + row * p_->weights.row_stride));
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(scales_ + std::int64_t{row} * p_->w_scales.row_stride));
    }
  }

  // Starts to read them. What lies past an edge is zero.
  SAMEBITS_DEVICE void read() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) steps_[i] = read(i);
  }

  SAMEBITS_DEVICE void write(std::byte* stage) const {
    arith::OrdinaryWords ordinary;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      ordinary.note_scales(steps_[i].scale);
      write(stage, i, steps_[i], [&](auto... arguments) { return ordinary.widen(arguments...); });
    }
    if (!__all_sync(~0U, ordinary.all_were())) {
#pragma unroll 1
      for (int i = 0; i < kCount; ++i)
        write(stage, i, read(i),
              [](auto... arguments) { return arith::widen_any_word(arguments...); });
    }
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
  }

 private:
  static constexpr int kDepth = Config::kDepth;
  static constexpr int kStep = Config::kBlockK / kBlockSteps;
  static constexpr int kRowsAtOnce = 8 / kDepth;
  static constexpr int kCount = Config::kWidth / kRowsAtOnce;

  struct Step {
    uint4 words;
    std::uint32_t scale;
  };

  SAMEBITS_DEVICE Step read(int i) const {
    Step step{};
    if (i * kRowsAtOnce >= rows_left_) return step;
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(step.words.x), "=r"(step.words.y), "=r"(step.words.z), "=r"(step.words.w)
                 : "l"(data_ + i * kRowsAtOnce * p_->weights.row_stride)
                 : "memory");
    step.scale = scales_[std::int64_t{i * kRowsAtOnce} * p_->w_scales.row_stride];
    return step;
  }

  template <class Widen>
  SAMEBITS_DEVICE void write(std::byte* stage, int i, const Step& step, Widen widen) const {
    const int rows = i * kRowsAtOnce;
    const auto write_half = [&](int half, std::uint32_t first, std::uint32_t second) {
      const uint2 low = widen(first, step.scale, 0);
      const uint2 high = widen(second, step.scale, 0);
      *reinterpret_cast<uint4*>(stage + rows * kBlockRowBytes +
                                (place_ ^ (rows % 8 + half) * 16)) = {low.x, low.y, high.x, high.y};
    };
    write_half(0, step.words.x, step.words.y);
    write_half(1, step.words.z, step.words.w);
  }

  const WgmmaParams* p_;
  const std::uint8_t* data_;
  const std::uint8_t* scales_;
  int rows_left_;
  int place_;
  Step steps_[kCount] = {};
};

}  // namespace samebits::gpu
