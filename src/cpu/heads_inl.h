// Attention's two kinds of product on the CPU, for heads that may be wider than a tile. Included
// once for each target.

#if defined(SAMEBITS_CPU_HEADS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SAMEBITS_CPU_HEADS_INL_H
#undef SAMEBITS_CPU_HEADS_INL_H
#else
#define SAMEBITS_CPU_HEADS_INL_H
#endif

#include "core/attention_problem.h"
#include "cpu/slabs_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {

static_assert(arith::kTileKeys == kTileColumns && arith::kTileKeys <= kDepth);

// A head's worth of sums for each row.
struct HeadValues {
  alignas(64) TileValues parts[kLargestHead / kTileColumns];

  // The next kPanelColumns follow it, if `column` is a multiple of that.
  float& at(int row, int column) {
    return HWY_NAMESPACE::at(parts[column / kTileColumns], row, column % kTileColumns);
  }

  void clear(int rows, int head_size) {
    for (int part = 0; part * kTileColumns < head_size; ++part) {
      HWY_NAMESPACE::clear(parts[part], rows);
    }
  }
};

// Vectors of a head, `pitch` apart.
template <class T>
struct Vectors {
  const T* first;
  std::int64_t pitch;
  int count;
};

template <class T>
class HeadMultiplier {
 public:
  // Of each of `down` with each of `across`.
  void dot_products(TileValues& results, Vectors<T> down, Vectors<T> across, int head_size) {
    clear(results, down.count);
    for (int first = 0; first < head_size; first += kDepth) {
      advance(results, {down.first + first, down.pitch, 1, down.count},
              {across.first + first, across.pitch, 1, across.count},
              std::min(kDepth, head_size - first));
    }
  }

  // Each row of `weights` has one for each vector.
  void add_weighted(HeadValues& sums, const Slab<T>& weights, Vectors<T> vectors, int head_size) {
    for (int first = 0; first < head_size; first += kTileColumns) {
      advance(sums.parts[first / kTileColumns], weights,
              {vectors.first + first, 1, vectors.pitch, std::min(kTileColumns, head_size - first)},
              vectors.count);
    }
  }

 private:
  HWY_NOINLINE void advance(TileValues& totals, const Slab<T>& x, const Slab<T>& w, int depth) {
    multiplier_.advance<T>(totals, x, w, depth);
  }

  SlabMultiplier multiplier_;
};

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
