// A producer makes a row's values. seek(team, span, pass) readies a span, and pack(place) gives a
// pack of it, rounded to the type that it would have if it were stored. That rounding is why a
// fused sink sees the very values that a separate kernel would read. A row that its team can hold
// is made once, however many passes there are over it.
#pragma once

#include "arith/activations.h"
#include "arith/formulas.h"
#include "arith/quantization.h"
#include "core/dispatch.h"
#include "cuda/rowwise/row_pack.cuh"

namespace samebits::gpu {

// The packs of the span that a producer made last.
template <class T, class TeamType>
class Held {
 public:
  using Team = TeamType;
  using Out = T;

  SAMEBITS_DEVICE Held(Team&, const RowProblem& problem, const RowOffsets& offsets)
      : p_(problem), offsets_(offsets) {}

  SAMEBITS_DEVICE const RowPack<T>& pack(const typename Team::At& at) const {
    return packs_[at.pack];
  }
  SAMEBITS_DEVICE Values<float> values(const typename Team::At& at) const {
    return widen(pack(at));
  }

  // Between passes. The compiler would otherwise keep what one pass made of the packs for the next,
  // and spill it.
  SAMEBITS_DEVICE void forget_origin() {
#pragma unroll
    for (RowPack<T>& pack : packs_) pack.forget_origin();
  }

 protected:
  // All loads are started before any is used.
  template <class In>
  SAMEBITS_DEVICE void read(RowPack<In> (&packs)[Team::kPacks], const Team& team, int span,
                            const RowOperand<const void>& operand,
                            RowProblem::Operand which) const {
#pragma unroll
    for (int i = 0; i < Team::kPacks; ++i) {
      packs[i] = load<In>(operand, offsets_.of[which], team.place(span, i));
    }
  }

  const RowProblem& p_;
  const RowOffsets& offsets_;
  RowPack<T> packs_[Team::kPacks];
  int span_ = -1;
};

template <class T>
__device__ __noinline__ RowPack<T> silu_of_any(RowPack<T> pack) {
  return map<T>([](float x) { return arith::activate<Activation::kSiluMul>(x); }, pack);
}

template <Activation kWhich, class T>
SAMEBITS_DEVICE RowPack<T> activate(const RowPack<T>& pack) {
  if constexpr (kWhich == Activation::kSiluMul) {
    if (sizeof(T) > 2 || largest_magnitude<T>(pack) > arith::to_bits(arith::kSiluLimit))
      return silu_of_any<T>(pack);
    return map<T>([](float x) { return arith::silu_within_limit(x); }, pack);
  } else {
    return map<T>([](float x) { return arith::activate<kWhich>(x); }, pack);
  }
}

// What needs no more of a row than the value's own column. For kAffineNorm that is its input.
template <class T, class Team, RowProblem::Producer kFormula = RowProblem::Producer::kIdentity,
          Activation kWhich = Activation{}>
class Elementwise : public Held<T, Team> {
 public:
  using Held<T, Team>::Held;

  SAMEBITS_DEVICE void seek(const Team& team, int span, Pass pass) {
    if (span == this->span_) return;
    this->span_ = span;
    const RowProblem& p = this->p_;
    auto& packs = this->packs_;
    RowPack<T> second[Team::kPacks];
    this->template read<T>(packs, team, span, p.x, RowProblem::kX);
    const bool adds =
        kFormula == Formula::kAdd || (kFormula == Formula::kAffineNorm && p.second.data != nullptr);
    if (adds || kGates) this->template read<T>(second, team, span, p.second, RowProblem::kSecond);
#pragma unroll
    for (int i = 0; i < Team::kPacks; ++i) {
      if constexpr (kFormula == Formula::kAdd || kFormula == Formula::kAffineNorm) {
        if (adds) packs[i] = packs[i] + second[i];
      } else if constexpr (kFormula == Formula::kSoftcap) {
        packs[i] = map<T>(p.softcap, packs[i]);
      } else if constexpr (kGates) {
        packs[i] = activate<kWhich, T>(packs[i]) * second[i];
      } else if constexpr (kFormula == Formula::kActivation) {
        packs[i] = activate<kWhich, T>(packs[i]);
      }
    }
    // The total may overwrite either of its terms, so not while they will be read again.
    if (adds && p.total.data != nullptr && (pass == Pass::kLast || team.holds_whole_row())) {
      team.for_each_pack(span, [&](const auto& at) {
        store(p.total, this->offsets_.of[RowProblem::kTotal], at, packs[at.pack]);
      });
    }
  }

 private:
  using Formula = RowProblem::Producer;
  static constexpr bool kGates = kFormula == Formula::kActivation && arith::kIsGated<kWhich>;
};

template <class T, class Team>
class Dequantized : public Held<T, Team> {
 public:
  using Held<T, Team>::Held;

  SAMEBITS_DEVICE void seek(const Team& team, int span, Pass) {
    const RowProblem& p = this->p_;
    RowPack<arith::E4M3> data[Team::kPacks];
    this->template read<arith::E4M3>(data, team, span, p.x, RowProblem::kX);
    with_scale(p.scheme, [&](auto type) {
      using Scale = decltype(type);
      Scale scales[Team::kPacks] = {};
      team.for_each_pack(span, [&](const auto& at) {
        scales[at.pack] = p.scale<Scale>(this->offsets_, at.column >> group_shift(p.scheme));
      });
#pragma unroll
      for (int i = 0; i < Team::kPacks; ++i) {
        this->packs_[i] =
            map<T>([&](float x) { return arith::dequantize<T>(x, scales[i]); }, data[i]);
      }
    });
  }
};

template <class Source>
class RmsNorm : public Source {
 public:
  using Team = typename Source::Team;
  using Out = typename Source::Out;

  SAMEBITS_DEVICE RmsNorm(Team& team, const RowProblem& problem, const RowOffsets& offsets)
      : Source(team, problem, offsets) {
    const float squares = team.reduce(
        static_cast<Source&>(*this), 0.0F, [](float x) { return x * x; }, arith::Plus{});
    this->forget_origin();
    inverse_ = arith::inverse_rms(squares, problem.width, problem.eps);
  }

  SAMEBITS_DEVICE void seek(const Team& team, int span, Pass pass) {
    if (span == normalized_) return;
    normalized_ = span;
    Source::seek(team, span, pass);
    auto& packs = this->packs_;
#pragma unroll
    for (int i = 0; i < Team::kPacks; ++i) {
      packs[i] = map<Out>([&](float x) { return x * inverse_; }, packs[i]);
    }
    const auto& weight = this->p_.weight;
    if (weight.data == nullptr) return;
    with_float(weight.dtype, [&](auto type) {
      using W = decltype(type);
#pragma unroll
      for (int i = 0; i < Team::kPacks; ++i) {
        const RowPack<W> weights = load<W>(weight, 0, team.place(span, i));
        if constexpr (std::is_same_v<W, Out>) {
          packs[i] = packs[i] * weights;
        } else {
          packs[i] = map<Out>([](float y, float w) { return y * w; }, packs[i], weights);
        }
      }
    });
  }

 private:
  float inverse_;
  int normalized_ = -1;
};

// LayerNorm, or RMSNorm with a zero-centered weight. One kernel is both, with or without a
// residual.
template <class T, class Team>
class AffineNorm : public Elementwise<T, Team, RowProblem::Producer::kAffineNorm> {
  using Source = Elementwise<T, Team, RowProblem::Producer::kAffineNorm>;

 public:
  SAMEBITS_DEVICE AffineNorm(Team& team, const RowProblem& problem, const RowOffsets& offsets)
      : Source(team, problem, offsets) {
    Source& source = *this;
    source.seek(team, 0, Pass::kEarlier);
    float mean = 0.0F;
    if (problem.centers) {
      const float sum = team.reduce(source, 0.0F, [](float x) { return x; }, arith::Plus{});
      mean = arith::row_mean(sum, problem.width);
      this->forget_origin();
    }
    const float squares =
        team.reduce(source, 0.0F, [=](float x) { return (x - mean) * (x - mean); }, arith::Plus{});
    this->forget_origin();
    team.forget_places();
    moments_ = {mean, arith::inverse_rms(squares, problem.width, problem.eps)};
  }

  SAMEBITS_DEVICE void seek(const Team& team, int span, Pass pass) {
    if (span == normalized_) return;
    normalized_ = span;
    Source::seek(team, span, pass);
    const RowProblem& p = this->p_;
    const auto formula = [&](float x, float weight, float bias) {
      return arith::normalize_affine(x, moments_, weight + p.weight_offset, bias);
    };
    with_float(p.weight.dtype, [&](auto type) {
      using W = decltype(type);
#pragma unroll
      for (int i = 0; i < Team::kPacks; ++i) {
        const auto at = team.place(span, i);
        this->packs_[i] = map<T>(formula, this->packs_[i], load_or_zeros<W>(p.weight, 0, at),
                                 load_or_zeros<W>(p.bias, 0, at));
      }
    });
  }

 private:
  arith::Moments moments_;
  int normalized_ = -1;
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

  SAMEBITS_DEVICE void seek(const Team& team, int span, Pass pass) {
    source_.seek(team, span, pass);
  }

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

}  // namespace samebits::gpu
