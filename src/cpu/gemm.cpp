// The product on the CPU. A task is one tile of the output, walked over all of K, and its scratch
// memory is a fixed few hundred KiB whatever the problem's size.
#include "cpu/targets.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "arith/formulas.h"
#include "arith/quantization.h"
#include "arith/tree.h"
#include "core/dispatch.h"
#include "core/integer.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "cpu/slabs_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

using arith::BFloat16;
using arith::E4M3;

static_assert(kDepth == arith::kFp8ChainLength, "a slab is one chain of an FP8 product");

struct Scratch {
  struct alignas(64) Level {
    TileValues values;
  };

  SlabMultiplier multiplier;
  // Slabs of e4m3 operands, widened.
  alignas(64) BFloat16 x[kTileRows][kDepth];
  alignas(64) BFloat16 w[kTileColumns][kDepth];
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

  void compute() {
    for (std::int64_t shard = 0; shard < p_.shards; ++shard) {
      const arith::TreeStep step(shard, p_.shards);
      TileValues& totals = scratch_.level(step.pending);
      const std::int64_t first = shard * p_.shard_length();
      clear(totals);
      if (p_.format == Format::kFp8) {
        sum_fp8_chains(totals, scratch_.level(step.pending + 1), first);
      } else if (p_.format == Format::kMxfp8) {
        widening_chain(totals, first);
      } else {
        with_float(p_.x.dtype, [&]<class In>(In) { chain<In>(totals, first); });
      }
      if (shard == 0 && p_.joins()) join_addend(totals);
      with_float(p_.out.dtype, [&]<class Out>(Out) { push<Out>(step); });
    }
    with_float(p_.out.dtype, [&]<class Out>(Out) { store<Out>(); });
  }

 private:
  void clear(TileValues& values) const {
    for (int panel = 0; panel < panels_; ++panel) {
      std::fill_n(&values[panel][0][0], rows_ * kPanelColumns, 0.0F);
    }
  }

  // Calls visit(k, depth) for each slab of the shard that starts at `first`.
  template <class Visit>
  void for_each_slab(std::int64_t first, Visit visit) const {
    for (std::int64_t done = 0; done < p_.shard_length(); done += kDepth) {
      visit(first + done,
            static_cast<int>(std::min<std::int64_t>(kDepth, p_.shard_length() - done)));
    }
  }

  template <class T>
  Slab<T> x_slab(std::int64_t k) const {
    return {static_cast<const T*>(p_.x.data) + offsets_.of[GemmProblem::kX] + p_.x.at(row_, k),
            p_.x.row_stride, p_.x.column_stride, rows_};
  }

  template <class T>
  Slab<T> w_slab(std::int64_t k) const {
    return {static_cast<const T*>(p_.w.data) + offsets_.of[GemmProblem::kW] + p_.w.at(column_, k),
            p_.w.row_stride, p_.w.column_stride, columns_};
  }

  template <class In>
  void chain(TileValues& totals, std::int64_t first) {
    for_each_slab(first, [&](std::int64_t k, int depth) {
      scratch_.multiplier.advance<In>(totals, x_slab<In>(k), w_slab<In>(k), depth);
    });
  }

  // to[first, end) = formula(each value of a row of the slab).
  template <class Formula>
  static void widen(BFloat16* HWY_RESTRICT to, const Slab<E4M3>& slab, int row, int first, int end,
                    Formula formula) {
    const E4M3* from = slab.at(row);
    E4M3 gathered[kDepth];
    if (slab.k_stride != 1) {
      for (int k = first; k < end; ++k) gathered[k] = from[k * slab.k_stride];
      from = gathered;
    }
    for (int k = first; k < end; ++k)
      to[k] = arith::narrow<BFloat16>(formula(arith::widen(from[k])));
  }

  // bf16 holds every e4m3 value.
  static Slab<BFloat16> widen(BFloat16 (*to)[kDepth], const Slab<E4M3>& slab, int depth) {
    for (int row = 0; row < slab.rows; ++row) widen(to[row], slab, row, 0, depth, std::identity{});
    return {to[0], kDepth, 1, slab.rows};
  }

  void widening_chain(TileValues& totals, std::int64_t first) {
    for_each_slab(first, [&](std::int64_t k, int depth) HWY_ATTR {
      const Slab<E4M3> w = w_slab<E4M3>(k);
      for (int column = 0; column < columns_; ++column) {
        for (int start = 0, end = 0; start < depth; start = end) {
          end = std::min(depth,
                         start + kMxfp8Columns - static_cast<int>((k + start) % kMxfp8Columns));
          const auto scale =
              p_.w_scales.at<arith::E8M0>(column_ + column, (k + start) / kMxfp8Columns);
          widen(scratch_.w[column], w, column, start, end, [scale](float value) HWY_ATTR {
            return arith::dequantize<BFloat16>(value, scale);
          });
        }
      }
      scratch_.multiplier.advance<BFloat16>(
          totals, x_slab<BFloat16>(k), Slab<BFloat16>{scratch_.w[0], kDepth, 1, columns_}, depth);
    });
  }

  // totals = formula(totals, parts, x's scale, w's scale), with the scales of `group`.
  template <class Formula>
  void update(TileValues& totals, const TileValues& parts, std::int64_t group,
              Formula formula) const {
    const Scales x_scales = p_.x_scales_of(offsets_);
    for (int panel = 0; panel < panels_; ++panel) {
      float of_w[kPanelColumns];
      for (int i = 0; i < kPanelColumns; ++i) {
        of_w[i] = p_.w_scales.at<float>(column_ + std::min(panel * kPanelColumns + i, columns_ - 1),
                                        group);
      }
      for (int row = 0; row < rows_; ++row) {
        const auto of_x = x_scales.at<float>(row_ + row, group);
        float* HWY_RESTRICT total = totals[panel][row];
        for (int i = 0; i < kPanelColumns; ++i) {
          total[i] = formula(total[i], parts[panel][row][i], of_x, of_w[i]);
        }
      }
    }
  }

  void sum_fp8_chains(TileValues& totals, TileValues& parts, std::int64_t first) {
    clear(parts);
    for_each_slab(first, [&](std::int64_t k, int depth) HWY_ATTR {
      scratch_.multiplier.advance<E4M3>(parts, widen(scratch_.x, x_slab<E4M3>(k), depth),
                                        widen(scratch_.w, w_slab<E4M3>(k), depth), depth);
      update(totals, parts, k / kGroupColumns,
             [scaled = p_.scales_each_chain](float total, float part, float of_x,
                                             float of_w) HWY_ATTR {
               return scaled ? arith::join_scaled_chain(total, part, arith::chain_scale(of_x, of_w))
                             : total + part;
             });
      clear(parts);
    });
    if (p_.scales_each_chain) return;
    update(totals, parts, 0, [](float total, float, float of_x, float of_w) HWY_ATTR {
      return arith::scale_sum(total, of_x, of_w);
    });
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
  tile.compute();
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
