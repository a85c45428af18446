// Attention's two kinds of product, a step at a time, for a warp's 16 rows. Their
// other operand is 16 rows of a Tile.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "cuda/attention/tile.cuh"
#include "cuda/common/mma_sync.cuh"
#include "cuda/common/warp.cuh"

namespace samebits::gpu::attention::portable {

inline constexpr int kStep = 16;

// A thread's share of 16 rows by 16 columns.
struct Fragment {
  std::uint32_t pairs[4];

  // Columns from kStep * `step` on.
  template <int kHeadSize, int kRows>
  SAMEBITS_DEVICE static Fragment of(Tile<kHeadSize, kRows>& tile, int first_row, int step) {
    Fragment f;
    cute::SM75_U32x4_LDSM_N::copy(own_chunk(tile, first_row, step), f.pairs[0], f.pairs[1],
                                  f.pairs[2], f.pairs[3]);
    return f;
  }

  // The same, with each of its four blocks of 8 x 8 transposed.
  template <int kHeadSize, int kRows>
  SAMEBITS_DEVICE static Fragment across(Tile<kHeadSize, kRows>& tile, int first_row, int step) {
    Fragment f;
    cute::SM75_U16x8_LDSM_T::copy(own_chunk(tile, first_row, step), f.pairs[0], f.pairs[1],
                                  f.pairs[2], f.pairs[3]);
    return f;
  }

 private:
  template <int kHeadSize, int kRows>
  SAMEBITS_DEVICE static const cute::uint128_t& own_chunk(Tile<kHeadSize, kRows>& tile,
                                                          int first_row, int step) {
    const std::byte* of_first_rows = tile.chunk(threadIdx.x % 16, 2 * step + threadIdx.x / 16 % 2);
    return *reinterpret_cast<const cute::uint128_t*>(of_first_rows + first_row * kPanelRowBytes);
  }
};

// Of each of `down`'s rows with each of those of Fragment::of. There are eight `results`.
template <class T>
SAMEBITS_DEVICE void add_dot_products(float* results, const Fragment& down, const Fragment& rows) {
  mma_step<T>(results, down.pairs, rows.pairs[0], rows.pairs[2]);
  mma_step<T>(results + 4, down.pairs, rows.pairs[1], rows.pairs[3]);
}

// Of the rows of Fragment::across. There are eight `sums`.
template <class T>
SAMEBITS_DEVICE void add_weighted_sums(float* sums, const Fragment& weights, const Fragment& rows) {
  mma_step<T>(sums, weights.pairs, rows.pairs[0], rows.pairs[1]);
  mma_step<T>(sums + 4, weights.pairs, rows.pairs[2], rows.pairs[3]);
}

}  // namespace samebits::gpu::attention::portable
