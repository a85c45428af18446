// A tile's values in a warp's registers, and mma.sync on those.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/attention/tile.cuh"
#include "cuda/common/mma_sync.cuh"
#include "cuda/common/warp.cuh"

namespace samebits::gpu::attention {

inline constexpr int kStep = 16;
inline constexpr int kPanelSteps = kPanelColumns / kStep;

// A thread's share of 16 rows by 16 columns: a pair of each of four blocks of 8 x 8.
struct Fragment {
  std::uint32_t pairs[4];
};

// What a fragment is in a product.
enum class Role : std::uint8_t {
  kDown,     // the rows of its results
  kAcross,   // the columns of dot products
  kWeighed,  // the rows that weights sum
};

// Reads a tile's fragments. Their addresses differ by constants, but for the swizzle.
template <Role kRole, int kRows>
class Fragments {
 public:
  template <int kHeadSize>
  SAMEBITS_DEVICE explicit Fragments(Tile<kHeadSize, kRows>& tile) {
    const unsigned block = threadIdx.x / 8 % 4;
    const unsigned lower = kRole == Role::kAcross ? block / 2 : block % 2;
    const unsigned right = kRole == Role::kAcross ? block % 2 : block / 2;
    own_ = cute::cast_smem_ptr_to_uint(tile.chunk(lower * 8 + threadIdx.x % 8, right));
  }

  // Of the 16 rows from `first_row` on, and the columns from kStep * `step` on.
  SAMEBITS_DEVICE Fragment operator()(int first_row, int step) const {
    const std::uint32_t address = (own_ ^ step % kPanelSteps * 2 * kStep) +
                                  (step / kPanelSteps * kRows + first_row) * kPanelRowBytes;
    const auto& chunk = *static_cast<const cute::uint128_t*>(__cvta_shared_to_generic(address));
    using Load = std::conditional_t<kRole == Role::kWeighed, cute::SM75_U16x8_LDSM_T,
                                    cute::SM75_U32x4_LDSM_N>;
    Fragment f;
    Load::copy(chunk, f.pairs[0], f.pairs[1], f.pairs[2], f.pairs[3]);
    return f;
  }

 private:
  std::uint32_t own_;
};

// One step of the chains of 16 rows by 16 columns, of which this thread has eight. The second
// fragment is kAcross or kWeighed.
template <class T>
SAMEBITS_DEVICE void add_step(float* sums, const Fragment& down, const Fragment& other) {
  mma_step<T>(sums, down.pairs, other.pairs[0], other.pairs[1]);
  mma_step<T>(sums + 4, down.pairs, other.pairs[2], other.pairs[3]);
}

}  // namespace samebits::gpu::attention
