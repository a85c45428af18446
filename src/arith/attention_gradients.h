// What attention's backward pass computes around its chains.
//
// A query's gradient is one chain over its keys. A key's and a value's are each one chain over the
// queries, with a query's heads side by side. A pair that is hidden adds an exact zero.
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/attention.h"

namespace samebits::arith {

// A chain rounds in steps of 16 terms, so its bits depend on where each term stands. Queries are
// therefore taken by kind, and then in their order, which keeps padding from shifting real ones.
enum class QueryKind : std::uint8_t {
  kLeading,    // it sees more keys than any query before it
  kRepeating,  // it sees no more, as padding after a real token does
  kBlind,      // it sees none, and takes no part
};

SAMEBITS_HD QueryKind kind_of_query(int seen, int most_seen_before) {
  if (seen <= 0) return QueryKind::kBlind;
  return seen > most_seen_before ? QueryKind::kLeading : QueryKind::kRepeating;
}

// attention_power(score, rate, this) is a key's share of the query's weights.
SAMEBITS_HD float offset_of(float log_sum_exp) {
  return fmaf(log_sum_exp, -static_cast<float>(kRatePerScale), kExponentBias);
}

// A query's `mean` is the tree of these over its vectors, less the gradient of its log_sum_exp. If
// that is not finite, the query and its result's gradient count as zeros, or they would spoil keys
// that are hidden.
template <class T>
SAMEBITS_HD float mean_term(T q, T gradient, T result) {
  return is_finite(q) ? widen(gradient) * widen(result) : NAN;
}

// With a soft cap, score_gradient takes this in place of the weight.
SAMEBITS_HD float weight_through_cap(float weight, float capped) {
  return weight * fmaf(-capped, capped, 1.0F);
}

// `of_weight` is the chain of the result's gradient and the key's value.
SAMEBITS_HD float score_gradient(float weight, float of_weight, float mean) {
  return weight * (of_weight - mean);
}

// A query's term of its sink's gradient, if it sees any keys.
SAMEBITS_HD float sink_gradient(float sink, float offset, float mean) {
  return narrow<float>(attention_power(sink, static_cast<float>(kRatePerScale), offset) *
                       (0.0F - mean));
}

// If any of a query's or a key's chains is not finite, all its gradients are NaN. Which chains
// those are could depend on what it does not see.
struct Spoilage {
  float addend = 0.0F;

  SAMEBITS_HD void see(float total) { addend = fmaf(total, 0.0F, addend); }
  SAMEBITS_HD float result(float total, float factor) const { return fmaf(total, factor, addend); }
};

}  // namespace samebits::arith
