// The product on the CPU. A task is one tile of the output, walked over all of K, and its scratch
// memory is a fixed few hundred KiB whatever the problem's size.
#include "cpu/targets.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "arith/formulas.h"
#include "arith/tree.h"
#include "core/dispatch.h"
#include "core/float_environment.h"
#include "core/integer.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "cpu/chain_inl.h"
#include "cpu/transpose_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

constexpr int kTileRows = 256;
constexpr int kTilePanels = 128 / kPanelColumns;
constexpr int kTileColumns = kTilePanels * kPanelColumns;

// A value for each place of a tile, as [panel][row][column of the panel].
using TileValues = float[kTilePanels][kTileRows][kPanelColumns];

struct Scratch {
  struct alignas(64) Level {
    TileValues values;
  };

  UnpackedRow x[kTileRows];
  UnpackedPanel w;
  std::vector<std::unique_ptr<Level>> levels;  // the tree's stack, and above it the running chains

  TileValues& level(int index) {
    while (std::ssize(levels) <= index) levels.push_back(std::make_unique_for_overwrite<Level>());
    return levels[index]->values;
  }
};

Scratch& scratch_of_this_thread() {
  thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
  return *scratch;
}

// Wide tiles share the unpacking of x. With few rows that is nothing, and it matters more that few
// rows of the weight are read side by side.
int tile_columns(const GemmProblem& problem) {
  return problem.m <= kChainRows && problem.w.column_stride == 1 ? kPanelColumns : kTileColumns;
}

class Tile {
 public:
  Tile(const GemmProblem& problem, std::int64_t item, std::int64_t row, std::int64_t column)
      : p_(problem),
        offsets_(problem.batch.offsets(item)),
        row_(row),
        column_(column),
        rows_(static_cast<int>(std::min<std::int64_t>(kTileRows, problem.m - row))),
        columns_(
            static_cast<int>(std::min<std::int64_t>(tile_columns(problem), problem.n - column))),
        panels_(ceil_div(columns_, kPanelColumns)) {}

  template <class In>
  void compute() {
    for (std::int64_t shard = 0; shard < p_.shards; ++shard) {
      const arith::TreeStep step(shard, p_.shards);
      TileValues& totals = scratch_.level(step.pending);
      chain<In>(totals, shard * p_.shard_length());
      if (shard == 0 && p_.joins()) join_addend(totals);
      with_float(p_.out.dtype, [&]<class Out>(Out) { push<Out>(step); });
    }
    with_float(p_.out.dtype, [&]<class Out>(Out) { store<Out>(); });
  }

 private:
  template <class In>
  void chain(TileValues& totals, std::int64_t first) {
    for (int panel = 0; panel < panels_; ++panel) {
      std::fill_n(&totals[panel][0][0], rows_ * kPanelColumns, 0.0F);
    }
    using Rounding = FloatEnvironment::Rounding;
    const FloatEnvironment environment(sizeof(In) == 2 ? Rounding::kTowardZero
                                                       : Rounding::kNearest);
    for (std::int64_t done = 0; done < p_.shard_length(); done += kDepth) {
      const auto depth = static_cast<int>(std::min<std::int64_t>(kDepth, p_.shard_length() - done));
      const In* x = static_cast<const In*>(p_.x.data) + offsets_.of[GemmProblem::kX] +
                    p_.x.at(row_, first + done);
      const In* w = static_cast<const In*>(p_.w.data) + offsets_.of[GemmProblem::kW] +
                    p_.w.at(column_, first + done);
      unpack_rows(x, depth);
      for (int panel = 0; panel < panels_; ++panel) {
        const int columns = std::min(kPanelColumns, columns_ - panel * kPanelColumns);
        const In* panel_w = w + p_.w.at(panel * kPanelColumns, 0);
        unpack_panel(panel_w, columns, depth);
        int row = 0;
        for (; row + kChainRows <= rows_; row += kChainRows) {
          advance<kChainRows>(totals[panel], x, panel_w, row, columns, depth);
        }
        for (; row < rows_; ++row) advance<1>(totals[panel], x, panel_w, row, columns, depth);
      }
    }
  }

  // Both operands are padded with zeros to a whole step, which a chain ignores.
  template <class In>
  void unpack_rows(const In* x, int depth) {
    In gathered[kDepth] = {};
    for (int row = 0; row < rows_; ++row) {
      const In* from = x + p_.x.at(row, 0);
      if (p_.x.column_stride != 1 || depth % arith::kChainStep != 0) {
        for (int k = 0; k < depth; ++k) gathered[k] = from[k * p_.x.column_stride];
        from = gathered;
      }
      scratch_.x[row].unpack(from, round_up(depth, arith::kChainStep));
    }
  }

  template <class In>
  void unpack_panel(const In* w, int columns, int depth) {
    const bool transposes = p_.w.column_stride == 1 && columns == kPanelColumns;
    const int first = transposes ? depth - depth % kSquareSide<In> : 0;
    unpack_squares(w, first);

    const int rest = round_up(depth, arith::kChainStep) - first;
    alignas(64) In gathered[kDepth * kPanelColumns];
    std::fill_n(gathered, rest * kPanelColumns, In{});
    for (int k = first; k < depth; ++k) {
      In* to = gathered + (k - first) * kPanelColumns;
      if (p_.w.row_stride == 1) {
        std::copy_n(w + p_.w.at(0, k), columns, to);
      } else {
        for (int column = 0; column < columns; ++column) to[column] = w[p_.w.at(column, k)];
      }
    }
    scratch_.w.unpack(gathered, first, rest);
  }

  // For a whole panel of weights whose K is contiguous.
  template <class In>
  void unpack_squares(const In* w, int depth) {
    constexpr int kSide = kSquareSide<In>;
    constexpr int kPiece = std::min(kSide, 4);
    const std::int64_t pitch = p_.w.row_stride;
    alignas(64) In square[kSide * kPanelColumns];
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
              reinterpret_cast<const char*>(w + column * pitch + k) + kDepth * sizeof(In), 0, 2);
        }
        scratch_.w.unpack(square + done * kPanelColumns, k + done, kPiece);
      }
    }
  }

  template <int kRows, class In>
  void advance(float (*totals)[kPanelColumns], const In* x, const In* w, int first_row, int columns,
               int depth) {
    constexpr auto kAdvance = sizeof(In) == 2 ? advance_chains<kRows> : advance_fma_chains<kRows>;
    const int padded = round_up(depth, arith::kChainStep);
    if (kAdvance(scratch_.x + first_row, scratch_.w, padded, totals + first_row)) return;
    for (int row = first_row; row < first_row + kRows; ++row) {
      for (int column = 0; column < columns; ++column) {
        float& total = totals[row][column];
        total = arith::chain(total, x + p_.x.at(row, 0), p_.x.column_stride, w + p_.w.at(column, 0),
                             p_.w.column_stride, depth);
      }
    }
  }

  void join_addend(TileValues& totals) const {
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < columns_; ++column) {
        const std::int64_t at =
            offsets_.of[GemmProblem::kAddend] + p_.addend.at(row_ + row, column_ + column);
        float& total = totals[column / kPanelColumns][row][column % kPanelColumns];
        total = arith::join_addend(
            total, p_.alpha, p_.beta,
            p_.has_addend() ? load_float(p_.addend.data, p_.addend.dtype, at) : 0.0F);
      }
    }
  }

  // Rounds the chains that lie on top of the stack, and folds them down into their slot.
  template <class Out>
  void push(const arith::TreeStep& step) {
    const int count = rows_ * kPanelColumns;
    for (int panel = 0; panel < panels_; ++panel) {
      float* upper = &scratch_.level(step.pending)[panel][0][0];
      for (int i = 0; i < count; ++i) upper[i] = arith::round_to<Out>(upper[i]);
      for (int level = step.pending - 1; level >= step.slot; --level) {
        float* lower = &scratch_.level(level)[panel][0][0];
        for (int i = 0; i < count; ++i) lower[i] = arith::round_to<Out>(lower[i] + upper[i]);
        upper = lower;
      }
    }
  }

  template <class Out>
  void store() {
    const TileValues& sums = scratch_.level(0);
    Out* out = static_cast<Out*>(p_.out.data) + offsets_.of[GemmProblem::kOut];
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < columns_; ++column) {
        out[p_.out.at(row_ + row, column_ + column)] =
            arith::narrow<Out>(sums[column / kPanelColumns][row][column % kPanelColumns]);
      }
    }
  }

  const GemmProblem& p_;
  Scratch& scratch_ = scratch_of_this_thread();
  IndexSpace<GemmProblem::kOperands>::Offsets offsets_;
  std::int64_t row_;
  std::int64_t column_;
  int rows_;
  int columns_;
  int panels_;
};

std::int64_t tiles_per_item(const GemmProblem& problem) {
  return ceil_div(problem.m, kTileRows) * ceil_div(problem.n, tile_columns(problem));
}

void compute_tile(const GemmProblem& problem, std::int64_t task) {
  const std::int64_t across = ceil_div(problem.n, tile_columns(problem));
  const std::int64_t index = task % tiles_per_item(problem);
  Tile tile(problem, task / tiles_per_item(problem), index / across * kTileRows,
            index % across * tile_columns(problem));
  with_float(problem.x.dtype, [&]<class In>(In) { tile.compute<In>(); });
}

}  // namespace

void run_gemm(const GemmProblem& problem) {
  parallel_for(problem.batch.count * tiles_per_item(problem),
               [&](std::int64_t task) { compute_tile(problem, task); });
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {

HWY_EXPORT(run_gemm);

void gemm(const GemmProblem& problem) { HWY_DYNAMIC_DISPATCH(run_gemm)(problem); }

}  // namespace samebits::cpu
#endif
