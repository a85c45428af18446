// The wgmma instructions, and where their operands and results lie.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <cute/arch/util.hpp>
#include <utility>

#include "cuda/common/warp.cuh"
#include "cuda/sm90/shapes.h"

namespace samebits::gpu {

namespace gmma = cute::SM90::GMMA;

// CuTe spells each shape and type in a name of its own.
template <int kWidth>
struct Instructions;

#define SAMEBITS_INSTRUCTIONS(width)                                                              \
  template <>                                                                                     \
  struct Instructions<width> {                                                                    \
    template <gmma::Major kWMajor, gmma::Major kXMajor = gmma::Major::K>                          \
    using BFloat16 = gmma::MMA_64x##width##x16_F32BF16BF16_SS<kXMajor, kWMajor>;                  \
    template <gmma::Major kWMajor, gmma::Major kXMajor = gmma::Major::K>                          \
    using Float16 = gmma::MMA_64x##width##x16_F32F16F16_SS<kXMajor, kWMajor>;                     \
    using E4M3 = gmma::MMA_64x##width##x32_F32E4M3E4M3_SS_TN<>;                                   \
    template <gmma::Major kWMajor>                                                                \
    using BFloat16FromRegisters =                                                                 \
        gmma::MMA_64x##width##x16_F32BF16BF16_RS<gmma::Major::K, kWMajor>;                        \
    template <gmma::Major kWMajor>                                                                \
    using Float16FromRegisters = gmma::MMA_64x##width##x16_F32F16F16_RS<gmma::Major::K, kWMajor>; \
  }
SAMEBITS_INSTRUCTIONS(16);
SAMEBITS_INSTRUCTIONS(32);
SAMEBITS_INSTRUCTIONS(48);
SAMEBITS_INSTRUCTIONS(64);
SAMEBITS_INSTRUCTIONS(80);
SAMEBITS_INSTRUCTIONS(96);
SAMEBITS_INSTRUCTIONS(112);
SAMEBITS_INSTRUCTIONS(128);
SAMEBITS_INSTRUCTIONS(144);
SAMEBITS_INSTRUCTIONS(160);
SAMEBITS_INSTRUCTIONS(192);
SAMEBITS_INSTRUCTIONS(224);
SAMEBITS_INSTRUCTIONS(256);
#undef SAMEBITS_INSTRUCTIONS

// Starts one step of the chains in `values`, or their first if not `resume`.
template <class Instruction, int kCount, class... Operands>
SAMEBITS_DEVICE void start_step(float (&values)[kCount], bool resume, Operands... operands) {
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    Instruction::fma(operands..., values[kIndex]...,
                     resume ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }(std::make_index_sequence<kCount>{});
}

// The compiler does not know that wgmma is still at work on registers after it is issued. (A
// range-for here can leave a pointer behind, and with it the registers in memory.)
template <class T, int kCount>
SAMEBITS_DEVICE void fence_registers(T (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(registers[i]);
}

// Of a row in shared memory, whatever the format.
inline constexpr int kStepBytes = kBlockRowBytes / kBlockSteps;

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

}  // namespace samebits::gpu
