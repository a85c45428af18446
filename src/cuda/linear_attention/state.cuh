// A scan's matrix in registers, and its view of a staged token; see arith/delta_rule.h. A lane has
// one chain's rows of a few columns. Neighbouring lanes have the same chain, so that they share
// their reads of shared memory.
#pragma once

#include "cuda/linear_attention/stage.cuh"

namespace samebits::gpu::linear_attention {

SAMEBITS_DEVICE int own_chain() { return lane() / kChainLanes; }

template <class Shape>
SAMEBITS_DEVICE int column_in_warp() {
  return lane() % kChainLanes * Shape::kLaneColumns;
}

template <class Shape>
SAMEBITS_DEVICE int column_in_block() {
  return threadIdx.x / 32 * Shape::kWarpColumns + column_in_warp<Shape>();
}

template <int kCount>
SAMEBITS_DEVICE arith::Values<kCount> load_values(const float* from) {
  return arith::reinterpret<arith::Values<kCount>>(Pack<float, kCount>::load_aligned(from));
}

template <int kCount>
SAMEBITS_DEVICE void store_values(float* to, const arith::Values<kCount>& values) {
  arith::reinterpret<Pack<float, kCount>>(values).store_aligned(to);
}

template <class Shape>
class State {
 public:
  using Columns = arith::Values<Shape::kLaneColumns>;

  // Of zeros.
  SAMEBITS_DEVICE State(int first_column, int rows, int columns)
      : column_(first_column + column_in_block<Shape>()), rows_(column_ < columns ? rows : 0) {}

  SAMEBITS_DEVICE void load(const States& states, int slot, int head) {
    visit(states, slot, head, []<int kCount>(const float* from, Count<kCount>, auto own) {
      const auto stored = load_values<kCount>(from);
#pragma unroll
      for (int i = 0; i < kCount; ++i) own(i) = stored[i];
    });
  }

  SAMEBITS_DEVICE void store(const States& states, int slot, int head) {
    visit(states, slot, head, []<int kCount>(float* to, Count<kCount>, auto own) {
      store_values(
          to, arith::Values<kCount>::from([&](int i) { return arith::finite_or_nan(own(i)); }));
    });
  }

  SAMEBITS_DEVICE Columns chains(const ChainShare& u) const {
    Columns sums{};
    for_each([&](int i, int j) { sums.of[j] = fmaf(u[i], values_[i][j], sums[j]); });
    return sums;
  }

  SAMEBITS_DEVICE static Columns total(Columns sums) {
#pragma unroll
    for (int distance = kChainLanes; distance < 32; distance *= 2) {
      sums =
          Columns::from([&](int j) { return sums[j] + __shfl_xor_sync(~0U, sums[j], distance); });
    }
    return sums;
  }

  SAMEBITS_DEVICE void scale(float factor) {
    for_each([&](int i, int j) { values_[i][j] *= factor; });
  }

  SAMEBITS_DEVICE void add(const ChainShare& u, const Columns& x) {
#pragma unroll
    for (int j = 0; j < Columns::kSize; ++j) {  // outermost, for the registers' reuse cache
#pragma unroll
      for (int i = 0; i < ChainShare::kSize; ++i) values_[i][j] = fmaf(u[i], x[j], values_[i][j]);
    }
  }

 private:
  template <int kCount>
  using Count = std::integral_constant<int, kCount>;

  template <class Visit>
  SAMEBITS_DEVICE static void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < ChainShare::kSize; ++i) {
#pragma unroll
      for (int j = 0; j < Columns::kSize; ++j) visit(i, j);
    }
  }

  // Calls access(an address, Count<n>, own), where own(0) to own(n - 1) lie side by side there.
  template <class Access>
  SAMEBITS_DEVICE void visit(const States& states, int slot, int head, Access access) {
    float* matrix = states.at(slot, head);
    if (matrix == nullptr) return;
    matrix += column_ * states.outer_stride;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int row = first_of_run(own_chain(), run);
      if (row >= rows_) continue;
      if (states.inner_stride == 1) {
#pragma unroll
        for (int j = 0; j < Columns::kSize; ++j) {
          access(matrix + j * states.outer_stride + row, Count<kDeltaRun>{},
                 [&](int i) -> float& { return values_[run * kDeltaRun + i][j]; });
        }
      } else {
#pragma unroll
        for (int i = 0; i < kDeltaRun; ++i) {
          access(matrix + (row + i) * states.inner_stride, Count<Columns::kSize>{},
                 [&](int j) -> float& { return values_[run * kDeltaRun + i][j]; });
        }
      }
    }
  }

  float values_[ChainShare::kSize][Columns::kSize] = {};
  int column_;
  int rows_;
};

template <class Kind, class Shape>
struct Token {
  using Columns = typename State<Shape>::Columns;

  StagedToken<Kind, Shape>* staged;

  SAMEBITS_DEVICE arith::DeltaFactors factors() const { return staged->factors; }

  SAMEBITS_DEVICE ChainShare inner(int index) const {
    arith::Values<kDeltaRun> runs[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs[i] = load_values<kDeltaRun>(staged->inners[index] + first_of_run(own_chain(), i));
    }
    return ChainShare::from([&](int i) { return runs[i / kDeltaRun][i % kDeltaRun]; });
  }

  SAMEBITS_DEVICE Columns outer(int index) const {
    return load_values<Columns::kSize>(staged->outers[index] + column_in_block<Shape>());
  }

  SAMEBITS_DEVICE void emit(int index, const Columns& values) const {
    store_values(staged->results[index][threadIdx.x / 32][own_chain()] + column_in_warp<Shape>(),
                 values);
  }
};

// One that has been read into registers.
template <class Kind, class Shape>
class HeldToken : public Token<Kind, Shape> {
 public:
  using Base = Token<Kind, Shape>;

  SAMEBITS_DEVICE explicit HeldToken(StagedToken<Kind, Shape>* staged)
      : Base{staged}, factors_(Base::factors()) {
#pragma unroll
    for (int i = 0; i < Kind::kInners; ++i) inners_[i] = Base::inner(i);
#pragma unroll
    for (int i = 0; i < Kind::kOuters; ++i) outers_[i] = Base::outer(i);
  }

  SAMEBITS_DEVICE arith::DeltaFactors factors() const { return factors_; }
  SAMEBITS_DEVICE ChainShare inner(int index) const { return inners_[index]; }
  SAMEBITS_DEVICE auto outer(int index) const { return outers_[index]; }

 private:
  arith::DeltaFactors factors_;
  ChainShare inners_[Kind::kInners];
  typename Base::Columns outers_[Kind::kOuters];
};

}  // namespace samebits::gpu::linear_attention
