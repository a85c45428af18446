// Drawing a token: the one with the largest logit / temperature + Gumbel noise, of those kept.
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/formulas.h"
#include "arith/noise.h"

namespace samebits::arith {

SAMEBITS_HD bool is_temperature(float value) { return value >= 0.0F && value <= kLargest<float>; }

// A greedy row's log-probabilities are those at 1.
SAMEBITS_HD float divisor_of(float temperature) { return temperature > 0.0F ? temperature : 1.0F; }

// Those of one row.
struct SampleSettings {
  std::uint64_t seed = 0;
  std::uint64_t position = 0;
  float temperature = 1.0F;
  std::int64_t top_k = 0;
  float top_p = 1.0F;
  float min_p = 0.0F;

  SAMEBITS_HD bool are_valid() const {
    return is_temperature(temperature) && top_k >= -1 && top_p >= 0.0F && top_p <= 1.0F &&
           min_p >= 0.0F && min_p <= 1.0F;
  }
};

// A row's logits at its temperature.
class Tempered {
 public:
  SAMEBITS_HD Tempered(const SampleSettings& settings, float largest)
      : divisor_(divisor_of(settings.temperature)),
        top_(largest / divisor_),
        floor_(settings.min_p >= 0x1p-126F ? log_of_normal(settings.min_p) : -INFINITY) {}

  SAMEBITS_HD float top() const { return top_; }
  // The largest logit gives 0.
  SAMEBITS_HD float shifted(float logit) const { return logit / divisor_ - top_; }
  SAMEBITS_HD float mass(float logit) const { return exp_of_nonpositive(shifted(logit)); }
  SAMEBITS_HD bool passes_min_p(float logit) const { return shifted(logit) >= floor_; }

  // From the tree of the row's masses.
  SAMEBITS_HD float logprob(float logit, float total) const {
    return narrow<float>(LogSoftmax(top_, total)(logit / divisor_));
  }

 private:
  float divisor_;
  float top_;
  float floor_;
};

// The values of T in rising order. The NaNs that come before -infinity count as that.
template <class T>
SAMEBITS_HD float value_at_place(std::uint32_t place) {
  constexpr std::uint32_t kSign = 1U << (8 * sizeof(T) - 1);
  const std::uint32_t bits = (place & kSign) != 0 ? place ^ kSign : ~place;
  float value = from_bits(bits);
  if constexpr (sizeof(T) == 2) value = widen(T{static_cast<std::uint16_t>(bits)});
  return (place & kSign) == 0 && is_nan(value) ? -INFINITY : value;
}

struct Sample {
  int token;
  float logprob;
};

// The CPU and the GPU differ only in their Row, whose logits are of the type T. It has:
//
//   width()
//   largest()           the largest logit, passing over NaNs
//   tree(map)           the tree of map(logit)
//   count(holds)        of the logits for which holds(logit)
//   first_largest(key)  the first token with the largest key, or 0 if no key is above -infinity;
//                       key(quad, its logits) gives a quad's keys, and padding is -infinity
//   logit(token)
//
// Every filter keeps the logits above some bound, so none needs a sort.
template <class T, class Row>
class Sampler {
 public:
  SAMEBITS_HD Sampler(Row& row, const SampleSettings& settings)
      : row_(row), settings_(settings), largest_(row.largest()), tempered_(settings, largest_) {}

  SAMEBITS_HD Sample draw() {
    const float tree = row_.tree([&](float logit) { return tempered_.mass(logit); });
    const float total = settings_.are_valid() ? tree : from_bits(kNanBits);
    const int token = settings_.temperature == 0.0F || is_nan(total)
                          ? row_.first_largest([](int, Quad<float> logits) { return logits; })
                          : draw_kept(total);
    return {token, tempered_.logprob(row_.logit(token), total)};
  }

 private:
  // A token's noise is fixed, so the winner of a set also wins any subset that it is in. If top-p
  // drops the winner, it drops all that are no more likely, and the rest race again. That takes
  // about 1 - log(top_p) races.
  SAMEBITS_HD int draw_kept(float total) {
    const bool has_top_p = settings_.top_p < 1.0F;
    float bound = settings_.top_k > 0 && settings_.top_k < row_.width() ? top_k_bound() : -INFINITY;
    if (has_top_p && (bound > -INFINITY || settings_.min_p > 0.0F)) total = mass_above(bound);
    for (;;) {
      const int token = winner_above(bound);
      if (!has_top_p) return token;
      bound = row_.logit(token);
      if (bound == largest_ || mass_above(bound) < settings_.top_p * total) return token;
    }
  }

  // The largest value that at least top_k logits are above, a bit at a time.
  SAMEBITS_HD float top_k_bound() {
    std::uint32_t place = 0;
    SAMEBITS_NO_UNROLL
    for (std::uint32_t bit = 1U << (8 * sizeof(T) - 1); bit != 0; bit >>= 1) {
      const float bound = value_at_place<T>(place | bit);
      if (row_.count([&](float logit) { return logit > bound; }) >= settings_.top_k) place |= bit;
    }
    return value_at_place<T>(place);
  }

  SAMEBITS_HD float mass_above(float bound) {
    return row_.tree([&](float logit) {
      const float mass = tempered_.mass(logit);
      return logit > bound && tempered_.passes_min_p(logit) ? mass : 0.0F;
    });
  }

  SAMEBITS_HD int winner_above(float bound) {
    return row_.first_largest([&](int quad, Quad<float> logits) {
      Quad<float> keys{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
      bool has_any = false;
      for (const float logit : logits.of) has_any |= logit > bound;
      if (!has_any) return keys;
      const Quad<std::uint32_t> words = random_words(settings_.seed, settings_.position, quad);
      SAMEBITS_UNROLL
      for (int i = 0; i < kQuadTokens; ++i) {
        const float logit = logits.of[i];
        const float key = tempered_.shifted(logit) + gumbel(words.of[i]);
        keys.of[i] = logit > bound && tempered_.passes_min_p(logit) ? key : -INFINITY;
      }
      return keys;
    });
  }

  Row& row_;
  SampleSettings settings_;
  float largest_;
  Tempered tempered_;
};

// The first of the largest keys that it has been shown, in rising order of token.
struct Leader {
  float key = -INFINITY;
  int token = 0;

  SAMEBITS_HD void see(int quad, const Quad<float>& keys) {
    SAMEBITS_UNROLL
    for (int i = 0; i < kQuadTokens; ++i) {
      if (keys.of[i] > key) *this = {keys.of[i], quad * kQuadTokens + i};
    }
  }
};

}  // namespace samebits::arith
