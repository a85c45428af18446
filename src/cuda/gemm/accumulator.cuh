// A consumer warpgroup's 64 rows of a tile in fp32 registers, and the wgmma that advances them.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <cute/arch/util.hpp>
#include <utility>

#include "arith/pairs.cuh"
#include "cuda/gemm/wgmma_params.h"

namespace samebits::gpu {

namespace gmma = cute::SM90::GMMA;

template <class In, int kWidth, gmma::Major kWMajor>
struct Instruction;

// CuTe spells each shape and type in a name of its own.
#define SAMEBITS_INSTRUCTION(width)                                           \
  template <gmma::Major kWMajor>                                              \
  struct Instruction<arith::BFloat16, width, kWMajor>                         \
      : gmma::MMA_64x##width##x16_F32BF16BF16_SS<gmma::Major::K, kWMajor> {}; \
  template <gmma::Major kWMajor>                                              \
  struct Instruction<arith::Float16, width, kWMajor>                          \
      : gmma::MMA_64x##width##x16_F32F16F16_SS<gmma::Major::K, kWMajor> {}
SAMEBITS_INSTRUCTION(32);
SAMEBITS_INSTRUCTION(48);
SAMEBITS_INSTRUCTION(64);
SAMEBITS_INSTRUCTION(80);
SAMEBITS_INSTRUCTION(96);
SAMEBITS_INSTRUCTION(112);
SAMEBITS_INSTRUCTION(128);
SAMEBITS_INSTRUCTION(144);
SAMEBITS_INSTRUCTION(160);
SAMEBITS_INSTRUCTION(192);
SAMEBITS_INSTRUCTION(224);
SAMEBITS_INSTRUCTION(256);
#undef SAMEBITS_INSTRUCTION

// How wgmma finds an operand that TMA wrote as swizzled rows of kRowBytes. Rows come in groups of
// eight, and `panel_bytes` apart lie the next kRowBytes of the contiguous dimension.
template <int kRowBytes>
class Descriptor {
 public:
  SAMEBITS_DEVICE Descriptor(const std::byte* start, int panel_bytes)
      : low_((cute::cast_smem_ptr_to_uint(start) & 0x3FFFF) >> 4 | panel_bytes >> 4 << 16) {}

  SAMEBITS_DEVICE Descriptor operator+(int bytes) const {
    Descriptor moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  SAMEBITS_DEVICE std::uint64_t bits() const {
    constexpr std::uint64_t kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
    constexpr std::uint64_t kGroupStride = 8 * kRowBytes >> 4;
    return kSwizzle << 62 | kGroupStride << 32 | low_;
  }

 private:
  std::uint32_t low_;
};

// Pair p of a thread lies at row pair_row(p) and column pair_column(p) of its warp's 16 rows.
SAMEBITS_DEVICE int pair_row(int pair) { return threadIdx.x % 32 / 4 + pair % 2 * 8; }
SAMEBITS_DEVICE int pair_column(int pair) { return threadIdx.x % 4 * 2 + pair / 2 * 8; }

template <class Config>
class Accumulator {
 public:
  float values[Config::kWidth / 2] = {};

  SAMEBITS_DEVICE Accumulator(const std::byte* stages, int x_rows, int consumer)
      : x_block_bytes_(x_rows * kBlockRowBytes),
        x_(stages + consumer * kConsumerRows * kBlockRowBytes, 0),
        w_(stages + Config::kDepth * x_block_bytes_, kKMajor ? 0 : kBlockK * kWRowBytes) {}

  // Starts the steps of the stage at `offset`, in the order of K. `resume` is false where a chain
  // begins. Calls `released` as soon as the stage before has been read, while steps are queued to
  // keep the tensor cores busy.
  template <class Released>
  SAMEBITS_DEVICE void start_stage(int offset, bool resume, Released released) {
    constexpr int kStep = 16;
    constexpr int kWStepBytes = kStep * (kKMajor ? 2 : kWRowBytes);
    constexpr int kSteps = kBlockK / kStep;
    pin();
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < Config::kDepth * kSteps; ++i) {
      const auto x = x_ + offset + i / kSteps * x_block_bytes_ + i % kSteps * kStep * 2;
      const auto w = w_ + offset + i / kSteps * Config::kWBlockBytes + i % kSteps * kWStepBytes;
      issue(x.bits(), w.bits(), resume || i > 0, std::make_index_sequence<Config::kWidth / 2>{});
      if (i + 1 == Config::kDepth * kSteps / 2) {
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        released();
      }
    }
    cute::warpgroup_commit_batch();
  }

  // Waits for `values`.
  SAMEBITS_DEVICE void finish() {
    cute::warpgroup_wait<0>();
    pin();
  }

 private:
  static constexpr bool kKMajor = Config::kMajor == Major::kK;
  static constexpr int kWRowBytes = kKMajor ? kBlockRowBytes : Config::kChunkColumns * 2;

  // The compiler does not know that wgmma is still at work on the registers after it is issued.
  // (A range-for here can leave a pointer behind, and with it the accumulator in memory.)
  SAMEBITS_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < Config::kWidth / 2; ++i) cute::warpgroup_fence_operand(values[i]);
  }

  template <std::size_t... kIndex>
  SAMEBITS_DEVICE void issue(std::uint64_t x, std::uint64_t w, bool resume,
                             std::index_sequence<kIndex...>) {
    constexpr auto kWMajor = kKMajor ? gmma::Major::K : gmma::Major::MN;
    Instruction<typename Config::In, Config::kWidth, kWMajor>::fma(
        x, w, values[kIndex]..., resume ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }

  int x_block_bytes_;
  Descriptor<kBlockRowBytes> x_;
  Descriptor<kWRowBytes> w_;
};

}  // namespace samebits::gpu
