// The log-probability of a given token, its row's entropy, and their gradients.
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/sampling.h"

namespace samebits::arith {

// A logit's log-probability is (logit / temperature - top) - log_total.
struct Normalizer {
  float top;
  float log_total;
};

// For a Row of Sampler.
template <class Row>
class Scorer {
 public:
  SAMEBITS_HD Scorer(Row& row, float temperature, bool is_valid)
      : row_(row), tempered_({.temperature = temperature}, row.largest()) {
    const float tree = row.tree([&](float logit) { return tempered_.mass(logit); });
    total_ = is_valid && is_temperature(temperature) ? tree : NAN;
  }

  SAMEBITS_HD Normalizer normalizer() const {
    return {narrow<float>(tempered_.top() + 0.0F), narrow<float>(log_of_normal(total_))};
  }

  SAMEBITS_HD float logprob(int token) const {
    return tempered_.logprob(row_.logit(token), total_);
  }

  SAMEBITS_HD float entropy() const {
    const float weighted = row_.tree([&](float logit) {
      const float mass = tempered_.mass(logit);
      return mass == 0.0F ? 0.0F : mass * tempered_.shifted(logit);
    });
    return narrow<float>(log_of_normal(total_) - weighted / total_);
  }

 private:
  Row& row_;
  Tempered tempered_;
  float total_;
};

// Of one row's logits.
class ScoreGradient {
 public:
  SAMEBITS_HD ScoreGradient(float temperature, const Normalizer& normalizer, float of_logprob,
                            float entropy, float of_entropy)
      : divisor_(divisor_of(temperature)),
        normalizer_(normalizer),
        of_logprob_(of_logprob / divisor_),
        entropy_(entropy),
        of_entropy_(of_entropy / divisor_) {}

  SAMEBITS_HD float operator()(float logit, bool is_token) const {
    const float logprob = (logit / divisor_ - normalizer_.top) - normalizer_.log_total;
    const float probability = exp_of_nonpositive(logprob);
    // A masked logit must not make 0 * infinity.
    const float surprise = probability == 0.0F ? 0.0F : logprob + entropy_;
    return fmaf(-probability, fmaf(of_entropy_, surprise, of_logprob_),
                is_token ? of_logprob_ : 0.0F);
  }

 private:
  float divisor_;
  Normalizer normalizer_;
  float of_logprob_;
  float entropy_;
  float of_entropy_;
};

}  // namespace samebits::arith
