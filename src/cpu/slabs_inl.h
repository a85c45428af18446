// Advances a tile's chains over a slab of K: unpacks both operands, and runs the SIMD chain or,
// where that cannot, the scalar one. Included once for each target.

#if defined(SAMEBITS_CPU_SLABS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SAMEBITS_CPU_SLABS_INL_H
#undef SAMEBITS_CPU_SLABS_INL_H
#else
#define SAMEBITS_CPU_SLABS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "arith/chain.h"
#include "core/float_environment.h"
#include "core/integer.h"
#include "cpu/chain_inl.h"
#include "cpu/unpack_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {

inline constexpr int kTileRows = 256;
inline constexpr int kTilePanels = 128 / kPanelColumns;
inline constexpr int kTileColumns = kTilePanels * kPanelColumns;

// A value for each place of a tile, as [panel][row][column of the panel].
using TileValues = float[kTilePanels][kTileRows][kPanelColumns];

inline float& at(TileValues& values, int row, int column) {
  return values[column / kPanelColumns][row][column % kPanelColumns];
}

inline void clear(TileValues& values, int rows) {
  for (auto& panel : values) std::fill_n(&panel[0][0], rows * kPanelColumns, 0.0F);
}

template <class Format, class T>
void advance_scalar_chains(float (*totals)[kPanelColumns], const Slab<T>& x, const Slab<T>& w,
                           int depth) {
  for (int row = 0; row < x.rows; ++row) {
    for (int column = 0; column < w.rows; ++column) {
      float& total = totals[row][column];
      total = arith::chain<Format>(total, x.at(row), x.k_stride, w.at(column), w.k_stride, depth);
    }
  }
}

#if HWY_TARGET == HWY_SCALAR

// With one lane, the scalar chain is all there is.
class SlabMultiplier {
 public:
  template <class Format, class T>
  void advance(TileValues& totals, const Slab<T>& x, const Slab<T>& w, int depth) {
    for (int column = 0; column < w.rows; column += kPanelColumns) {
      advance_scalar_chains<Format>(totals[column / kPanelColumns], x,
                                    w.part(column, kPanelColumns), depth);
    }
  }
};

#else

class SlabMultiplier {
 public:
  // The slabs hold values of Format.
  template <class Format, class T>
  void advance(TileValues& totals, const Slab<T>& x, const Slab<T>& w, int depth) {
    using Rounding = FloatEnvironment::Rounding;
    const FloatEnvironment environment(sizeof(T) == 2 ? Rounding::kTowardZero : Rounding::kNearest);
    for (int row = 0; row < x.rows; ++row) x_[row].unpack<Format>(x, row, depth);
    for (int column = 0; column < w.rows; column += kPanelColumns) {
      const Slab<T> panel = w.part(column, kPanelColumns);
      // After the last panel comes the first one's next slab.
      const bool is_last = column + kPanelColumns >= w.rows;
      w_.unpack<Format>(panel, depth, is_last ? w.at(0, depth) : w.at(column + kPanelColumns));
      auto& sums = totals[column / kPanelColumns];
      int row = 0;
      for (; row + kChainRows <= x.rows; row += kChainRows) {
        advance_rows<Format, kChainRows>(sums, x, panel, row, depth);
      }
      for (; row < x.rows; ++row) advance_rows<Format, 1>(sums, x, panel, row, depth);
    }
  }

 private:
  template <class Format, int kRows, class T>
  void advance_rows(float (*totals)[kPanelColumns], const Slab<T>& x, const Slab<T>& w,
                    int first_row, int depth) {
    using Rules = arith::ChainRules<Format>;
    constexpr auto kAdvance =
        sizeof(T) == 2 ? advance_chains<Rules, kRows> : advance_fma_chains<kRows>;
    if (kAdvance(x_ + first_row, w_, round_up(depth, Rules::kStep), totals + first_row)) return;
    advance_scalar_chains<Format>(totals + first_row, x.part(first_row, kRows), w, depth);
  }

  UnpackedRow x_[kTileRows];
  UnpackedPanel w_;
};

#endif

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
