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

#include "core/float_environment.h"
#include "core/integer.h"
#include "cpu/chain_inl.h"
#include "cpu/transpose_inl.h"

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

// A tile's rows of one operand, over at most kDepth of K.
template <class T>
struct Slab {
  const T* data;
  std::int64_t row_stride;
  std::int64_t k_stride;
  int rows;

  const T* at(int row, int k = 0) const { return data + row * row_stride + k * k_stride; }
};

class SlabMultiplier {
 public:
  // The slabs hold values of Format.
  template <class Format, class T>
  void advance(TileValues& totals, const Slab<T>& x, const Slab<T>& w, int depth) {
    using Rounding = FloatEnvironment::Rounding;
    const FloatEnvironment environment(sizeof(T) == 2 ? Rounding::kTowardZero : Rounding::kNearest);
    unpack_rows<Format>(x, depth);
    for (int column = 0; column < w.rows; column += kPanelColumns) {
      const Slab<T> panel{w.at(column), w.row_stride, w.k_stride,
                          std::min(kPanelColumns, w.rows - column)};
      auto& sums = totals[column / kPanelColumns];
      unpack_panel<Format>(panel, depth);
      int row = 0;
      for (; row + kChainRows <= x.rows; row += kChainRows) {
        advance_rows<Format, kChainRows>(sums, x, panel, row, depth);
      }
      for (; row < x.rows; ++row) advance_rows<Format, 1>(sums, x, panel, row, depth);
    }
  }

 private:
  // Both operands are padded with zeros to a whole step, which a chain ignores.
  template <class Format>
  static int padded(int depth) {
    return round_up(depth, arith::ChainRules<Format>::kStep);
  }

  template <class Format, class T>
  void unpack_rows(const Slab<T>& x, int depth) {
    T gathered[kDepth] = {};
    for (int row = 0; row < x.rows; ++row) {
      const T* from = x.at(row);
      if (x.k_stride != 1 || depth != padded<Format>(depth)) {
        for (int k = 0; k < depth; ++k) gathered[k] = from[k * x.k_stride];
        from = gathered;
      }
      x_[row].unpack<Format>(from, padded<Format>(depth));
    }
  }

  template <class Format, class T>
  void unpack_panel(const Slab<T>& w, int depth) {
    const bool transposes = w.k_stride == 1 && w.rows == kPanelColumns;
    const int first = transposes ? depth - depth % kSquareSide<T> : 0;
    unpack_squares<Format>(w, first);

    const int rest = padded<Format>(depth) - first;
    alignas(64) T gathered[kDepth * kPanelColumns];
    std::fill_n(gathered, rest * kPanelColumns, T{});
    for (int k = first; k < depth; ++k) {
      T* to = gathered + (k - first) * kPanelColumns;
      if (w.row_stride == 1) {
        std::copy_n(w.at(0, k), w.rows, to);
      } else {
        for (int column = 0; column < w.rows; ++column) to[column] = *w.at(column, k);
      }
    }
    w_.unpack<Format>(gathered, first, rest);
  }

  // For a whole panel of weights whose K is contiguous.
  template <class Format, class T>
  void unpack_squares(const Slab<T>& panel, int depth) {
    constexpr int kSide = kSquareSide<T>;
    constexpr int kPiece = std::min(kSide, 4);
    const T* w = panel.data;
    const std::int64_t pitch = panel.row_stride;
    alignas(64) T square[kSide * kPanelColumns];
    for (int k = 0; k < depth; k += kSide) {
      for (int column = 0; column < kPanelColumns; column += kSide) {
        transpose_square(square + column, kPanelColumns, w + column * pitch + k, pitch);
      }
      // A panel has more rows than the processor follows by itself. Their next slab is asked for a
      // little at a time, so that it arrives while this one is worked on.
      for (int done = 0; done < kSide; done += kPiece) {
        constexpr int kRows = kPanelColumns / kSide;
        for (int column = done * kRows; column < (done + kPiece) * kRows; ++column) {
          __builtin_prefetch(
              reinterpret_cast<const char*>(w + column * pitch + k) + kDepth * sizeof(T), 0, 2);
        }
        w_.unpack<Format>(square + done * kPanelColumns, k + done, kPiece);
      }
    }
  }

  template <class Format, int kRows, class T>
  void advance_rows(float (*totals)[kPanelColumns], const Slab<T>& x, const Slab<T>& w,
                    int first_row, int depth) {
    constexpr auto kAdvance = sizeof(T) == 2 ? advance_chains<arith::ChainRules<Format>, kRows>
                                             : advance_fma_chains<kRows>;
    if (kAdvance(x_ + first_row, w_, padded<Format>(depth), totals + first_row)) return;
    for (int row = first_row; row < first_row + kRows; ++row) {
      for (int column = 0; column < w.rows; ++column) {
        float& total = totals[row][column];
        total = arith::chain<Format>(total, x.at(row), x.k_stride, w.at(column), w.k_stride, depth);
      }
    }
  }

  UnpackedRow x_[kTileRows];
  UnpackedPanel w_;
};

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
