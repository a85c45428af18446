// How a token chooses and weighs its experts, and how their results are summed.
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/activations.h"
#include "arith/formulas.h"
#include "samebits/experts.h"

namespace samebits::arith {

// Orders values as a router does: the two zeros tie, and NaN is above all. It is never 0.
SAMEBITS_HD std::uint32_t rank_key(float value) {
  if (is_nan(value)) return ~0U;
  const std::uint32_t bits = to_bits(value + 0.0F);
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

struct Router {
  Scoring scoring = Scoring::kSoftmax;
  bool renormalizes = true;
  float scale = 1.0F;

  // `softmax` is that of the token's logits, if the scoring needs it.
  SAMEBITS_HD float score(float logit, const Softmax& softmax) const {
    return scoring == Scoring::kSoftmax ? softmax(logit) : sigmoid(logit);
  }

  // `total` is the tree of the chosen scores, best first. Sigmoids can all be 0.
  SAMEBITS_HD float weight(float score, float total) const {
    return (renormalizes ? score / (total + 1e-20F) : score) * scale;
  }
};

// A run's sum, before it joins the tree. With no -0 among the runs, adding an empty one changes
// nothing, so a kernel may pass over those.
template <class T>
SAMEBITS_HD float finish_run(float sum) {
  return round_to<T>(sum) + 0.0F;
}

}  // namespace samebits::arith
