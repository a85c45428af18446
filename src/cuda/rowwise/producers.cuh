// A producer makes a row's values. seek(team, span) readies a span, and values(place) gives a pack
// of it, rounded to the type that it would have if it were stored. That rounding is why a fused
// sink sees the very values that a separate kernel would read. finish(place) comes once for each
// pack, when it will not be read again.
#pragma once

#include "arith/formulas.h"
#include "core/dispatch.h"
#include "core/row_problem.h"
#include "cuda/rowwise/team.cuh"

namespace samebits::gpu {

using RowOffsets = IndexSpace<RowProblem::kOperands>::Offsets;

template <class T>
using RowPack = Pack<T, kPackColumns>;

// What lies past the row's end is zero.
template <class T, bool kDense>
SAMEBITS_DEVICE RowPack<T> load(const RowOperand<const void>& operand, std::int64_t offset,
                                const Place<kDense>& at) {
  const T* row = static_cast<const T*>(operand.data) + offset;
  if constexpr (kDense) {
    RowPack<T> pack{};
    if (at.valid > 0) pack = RowPack<T>::load_aligned(row + at.column);
    return pack;
  } else {
    return RowPack<T>::load(row + at.column * operand.stride, operand.stride, at.valid);
  }
}

// For a place that is at least partly within the row.
template <class T, bool kDense>
SAMEBITS_DEVICE void store(const RowOperand<void>& operand, std::int64_t offset,
                           const Place<kDense>& at, const RowPack<T>& pack) {
  T* row = static_cast<T*>(operand.data) + offset;
  if constexpr (kDense) {
    pack.store_aligned(row + at.column);
  } else {
    pack.store(row + at.column * operand.stride, operand.stride, at.valid);
  }
}

template <class T>
SAMEBITS_DEVICE Values<float> widen(const RowPack<T>& pack) {
  Values<float> values;
#pragma unroll
  for (int i = 0; i < kPackColumns; ++i) values.of[i] = arith::widen(pack[i]);
  return values;
}

template <class T>
SAMEBITS_DEVICE RowPack<T> narrow(const Values<float>& values) {
  RowPack<T> pack;
#pragma unroll
  for (int i = 0; i < kPackColumns; i += 2) {
    pack.pairs[i / 2] = arith::narrow_pair<T>(values.of[i], values.of[i + 1]);
  }
  return pack;
}

// x, or x + residual if kAdds. A row that its team can hold is read once, however many passes are
// made over it.
template <class T, class TeamType, bool kAdds = false>
class Input {
 public:
  using Team = TeamType;
  using Out = T;

  SAMEBITS_DEVICE Input(Team& team, const RowProblem& problem, const RowOffsets& offsets)
      : p_(problem), offsets_(offsets) {
    if (team.holds_whole_row()) read(team, 0);
  }

  SAMEBITS_DEVICE void seek(const Team& team, int span) {
    if (!team.holds_whole_row()) read(team, span);
  }

  SAMEBITS_DEVICE Values<float> values(const typename Team::At& at) const {
    return widen(packs_[at.pack]);
  }

  SAMEBITS_DEVICE void finish(const typename Team::At& at) const {
    if constexpr (kAdds) store(p_.total, offsets_.of[RowProblem::kTotal], at, packs_[at.pack]);
  }

 private:
  SAMEBITS_DEVICE void read(const Team& team, int span) {
    read(team, span, p_.x, offsets_.of[RowProblem::kX], packs_);
    if constexpr (kAdds) {
      RowPack<T> residual[Team::kPacks];
      read(team, span, p_.residual, offsets_.of[RowProblem::kResidual], residual);
#pragma unroll
      for (int pack = 0; pack < Team::kPacks; ++pack) packs_[pack] = packs_[pack] + residual[pack];
    }
  }

  SAMEBITS_DEVICE static void read(const Team& team, int span,
                                   const RowOperand<const void>& operand, std::int64_t offset,
                                   RowPack<T> (&packs)[Team::kPacks]) {
#pragma unroll
    for (int pack = 0; pack < Team::kPacks; ++pack) {
      packs[pack] = load<T>(operand, offset, team.place(span, pack));
    }
  }

  const RowProblem& p_;
  const RowOffsets& offsets_;
  RowPack<T> packs_[Team::kPacks];
};

// softmax or log_softmax. Its values are rounded only when they are stored, which may be in fp32.
template <class Source, class Formula>
class Exponential {
 public:
  using Team = typename Source::Team;
  using Out = typename Source::Out;

  SAMEBITS_DEVICE Exponential(Team& team, const RowProblem& problem, const RowOffsets& offsets)
      : source_(team, problem, offsets) {
    const float largest =
        team.reduce(source_, -INFINITY, [](float x) { return x; }, arith::Larger{});
    const float terms = team.reduce(
        source_, 0.0F, [&](float x) { return arith::softmax_term(x, largest); }, arith::Plus{});
    formula_ = Formula(largest, terms);
  }

  SAMEBITS_DEVICE void seek(const Team& team, int span) { source_.seek(team, span); }
  SAMEBITS_DEVICE void finish(const typename Team::At& at) const { source_.finish(at); }

  SAMEBITS_DEVICE Values<float> values(const typename Team::At& at) const {
    Values<float> y = source_.values(at);
#pragma unroll
    for (float& value : y.of) value = formula_(value);
    return y;
  }

 private:
  Source source_;
  Formula formula_;
};

template <class Source>
class RmsNorm {
 public:
  using Team = typename Source::Team;
  using Out = typename Source::Out;

  SAMEBITS_DEVICE RmsNorm(Team& team, const RowProblem& problem, const RowOffsets& offsets)
      : weight_(problem.weight), source_(team, problem, offsets) {
    const float squares = team.reduce(source_, 0.0F, [](float x) { return x * x; }, arith::Plus{});
    inverse_ = arith::inverse_rms(squares, problem.width, problem.eps);
  }

  SAMEBITS_DEVICE void seek(const Team& team, int span) { source_.seek(team, span); }
  SAMEBITS_DEVICE void finish(const typename Team::At& at) const { source_.finish(at); }

  SAMEBITS_DEVICE Values<float> values(const typename Team::At& at) const {
    Values<float> weights{{1, 1, 1, 1, 1, 1, 1, 1}};
    if (weight_.data != nullptr) {
      weights = with_float(weight_.dtype,
                           [&](auto type) { return widen(load<decltype(type)>(weight_, 0, at)); });
    }
    Values<float> y = source_.values(at);
#pragma unroll
    for (int i = 0; i < kPackColumns; ++i) {
      y.of[i] = arith::normalize<Out>(y.of[i], inverse_, weights.of[i]);
    }
    return widen(narrow<Out>(y));
  }

 private:
  const RowOperand<const void>& weight_;
  Source source_;
  float inverse_;
};

}  // namespace samebits::gpu
