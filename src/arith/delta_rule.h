// The gated delta rule, a token at a time, and the four scans that its gradients come from.
//
// A scan keeps a matrix, and in each step multiplies it by vectors along its *inner* dimension. Its
// *outer* dimension is a set of columns that never meet. The CPU and the GPU differ only in their
// State, which holds some of those columns, and has:
//
//   chains(u)    for each column, the chains of its dot product with u
//   total(c)     their tree
//   scale(a)     multiplies every element
//   add(u, x)    element (i, j) becomes fma(u[i], x[j], itself)
//
// A Token has inner(i), outer(i) and factors(), and emit(i, values) takes a result.
#pragma once

#include <cmath>

#include "arith/activations.h"
#include "samebits/linear_attention.h"

namespace samebits::arith {

// A dot product has kDeltaChains chains of FMAs, which take turns at kDeltaRun elements each.
inline constexpr int kDeltaChains = 8;
inline constexpr int kDeltaRun = 4;

template <int kCount>
struct Values {
  static constexpr int kSize = kCount;

  float of[kCount];

  template <class Formula>
  SAMEBITS_HD static Values from(Formula formula) {
    Values result;
    SAMEBITS_UNROLL
    for (int i = 0; i < kCount; ++i) result.of[i] = formula(i);
    return result;
  }
  SAMEBITS_HD float operator[](int i) const { return of[i]; }
};

// A kernel may pad a head with zeros. That can turn a -0 into +0, or an infinity into NaN, so
// whatever comes from a dot product goes through these two.
SAMEBITS_HD float without_negative_zero(float x) { return x + 0.0F; }
SAMEBITS_HD float finite_or_nan(float x) { return fmaf(x, 0.0F, x); }

// The quotient makes up for the rounding of 1 + small.
SAMEBITS_HD float softplus(float x) {
  const float small = exp_of_nonpositive(-fabsf(x));
  const float sum = 1.0F + small;
  const float log = sum == 1.0F ? small : log_of_normal(sum) * (small / (sum - 1.0F));
  return (x > 0.0F ? x : 0.0F) + log;
}

SAMEBITS_HD float inverse_length(float squares) { return 1.0F / sqrtf(squares + 1e-6F); }

// What multiplies a token's vectors in one head. The norms of q and k are in here, so neither is
// ever rounded.
struct alignas(16) DeltaFactors {
  float decay;
  float erase;
  float write;
  float read;

  SAMEBITS_HD static DeltaFactors of(float log_decay, float beta, float inverse_k, float read) {
    const float decay = exp(log_decay);
    const float write = beta * inverse_k;
    return {decay, write * inverse_k * decay, write, read};
  }
};

// What a scan is unless it says otherwise.
struct Scan {
  static constexpr int kInners = 2;
  // How many of the first inner vectors are fp32. The others have q's type.
  static constexpr int kWideInners = 0;
  static constexpr int kOuters = 1;
  static constexpr int kResults = 1;
  // Whether it emits chains, and not their totals.
  static constexpr bool kEmitsChains = true;
  static constexpr bool kIsReversed = false;

  SAMEBITS_HD static float outer_factor(int, const DeltaFactors& f) { return f.write; }
  SAMEBITS_HD static float result_factor(const DeltaFactors&) { return 1.0F; }
};

// What a token adds to the state along k, given what the state recalls for k.
template <class Outer>
SAMEBITS_HD Outer correction(const Outer& recalled, const Outer& written, float erase) {
  return Outer::from([&](int i) { return fmaf(-erase, recalled[i], written[i]); });
}

// Inner: k. Outer: v. Result: the corrections.
struct CorrectionScan : Scan {
  static constexpr int kInners = 1;
  static constexpr bool kEmitsChains = false;

  template <class State, class Token>
  SAMEBITS_HD static auto advance(State& state, const Token& token) {
    const auto k = token.inner(0);
    const DeltaFactors f = token.factors();
    const auto change = correction(state.total(state.chains(k)), token.outer(0), f.erase);
    state.scale(f.decay);
    state.add(k, change);
    return change;
  }

  template <class State, class Token>
  SAMEBITS_HD static void step(State& state, const Token& token) {
    token.emit(0, advance(state, token));
  }
};

// Inner: k and q. Outer: v. Result: the output.
struct ForwardScan : Scan {
  SAMEBITS_HD static float result_factor(const DeltaFactors& f) { return f.read; }

  template <class State, class Token>
  SAMEBITS_HD static void step(State& state, const Token& token) {
    CorrectionScan::advance(state, token);
    token.emit(0, state.chains(token.inner(1)));
  }
};

// It keeps the state's gradient. Inner: k and q. Outer: the output's gradient. Result: the
// corrections' gradient.
struct AdjointScan : Scan {
  static constexpr bool kEmitsChains = false;
  static constexpr bool kIsReversed = true;

  SAMEBITS_HD static float outer_factor(int, const DeltaFactors& f) { return f.read; }

  template <class State, class Token>
  SAMEBITS_HD static void step(State& state, const Token& token) {
    state.add(token.inner(1), token.outer(0));
    const auto k = token.inner(0);
    const DeltaFactors f = token.factors();
    const auto of_change = state.total(state.chains(k));
    state.scale(f.decay);
    state.add(k, correction(of_change, {}, f.erase));
    token.emit(0, of_change);
  }
};

// Given the corrections and their gradient, the rows of a state never meet either. So these two
// scans keep it transposed, and neither needs the other's. Inner: the corrections, their gradient
// and the output's.
struct TransposedScan : Scan {
  static constexpr int kInners = 3;
  static constexpr int kWideInners = 2;
};

// It keeps the state. Outer: k. Results: the old state times the corrections' gradient, and the new
// one times the output's.
struct ReadScan : TransposedScan {
  static constexpr int kResults = 2;

  SAMEBITS_HD static float outer_factor(int, const DeltaFactors&) { return 1.0F; }

  template <class State, class Token>
  SAMEBITS_HD static void step(State& state, const Token& token) {
    token.emit(0, state.chains(token.inner(1)));
    state.scale(token.factors().decay);
    state.add(token.inner(0), token.outer(0));
    token.emit(1, state.chains(token.inner(2)));
  }
};

// It keeps the state's gradient. Outer: k and q. Result: that gradient times the corrections.
struct WriteScan : TransposedScan {
  static constexpr int kOuters = 2;
  static constexpr bool kIsReversed = true;

  SAMEBITS_HD static float outer_factor(int index, const DeltaFactors& f) {
    return index == 0 ? -f.erase : f.read;
  }

  template <class State, class Token>
  SAMEBITS_HD static void step(State& state, const Token& token) {
    state.add(token.inner(2), token.outer(1));
    token.emit(0, state.chains(token.inner(0)));
    state.scale(token.factors().decay);
    state.add(token.inner(1), token.outer(0));
  }
};

// An outer value as a scan takes it, and a total as it is stored.
template <class Kind>
SAMEBITS_HD float scan_input(int index, float value, const DeltaFactors& f) {
  return without_negative_zero(value * Kind::outer_factor(index, f));
}

template <class Kind>
SAMEBITS_HD float scan_result(float total, const DeltaFactors& f) {
  return finite_or_nan(without_negative_zero(total) * Kind::result_factor(f));
}

}  // namespace samebits::arith
