// What each operation computes for one value, around its chains and trees.
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/elementary.h"
#include "arith/formats.h"

namespace samebits::arith {

// How a bias (alpha = beta = 1) or a scaled matrix joins a product's first chain.
SAMEBITS_HD float join_addend(float chain, float alpha, float beta, float addend) {
  return fmaf(alpha, chain, beta * addend);
}

// A row's tree over `count`, which is 1 for a sum. A zero becomes +0, so padding a row with zeros
// changes nothing.
SAMEBITS_HD float row_mean(float tree, std::int64_t count) {
  return (tree + 0.0F) / static_cast<float>(count);
}

SAMEBITS_HD float inverse_rms(float tree_of_squares, std::int64_t width, float eps) {
  return 1.0F / sqrtf(row_mean(tree_of_squares, width) + eps);
}

// Rounds before the weight, as transformers does. With no weight, pass 1.
template <class T>
SAMEBITS_HD float normalize(float x, float inverse_rms, float weight) {
  return round_to<T>(x * inverse_rms) * weight;
}

// What a norm takes from its row. RMSNorm's mean is 0.
struct Moments {
  float mean;
  float inverse;  // the inverse_rms of the values less that mean

  SAMEBITS_HD float standardize(float x) const { return (x - mean) * inverse; }
};

// LayerNorm, and RMSNorm with a zero-centered weight: neither rounds before its weight.
SAMEBITS_HD float normalize_affine(float x, Moments moments, float weight, float bias) {
  return fmaf(moments.standardize(x), weight, bias);
}

// cap * tanh(x / cap), and its derivative.
class Softcap {
 public:
  Softcap() = default;
  explicit Softcap(float cap) : cap_(cap), inverse_(1.0F / cap) {}

  SAMEBITS_HD float operator()(float x) const { return cap_ * tanh(x * inverse_); }
  SAMEBITS_HD float slope(float x) const {
    const float t = tanh(x * inverse_);
    return fmaf(-t, t, 1.0F);
  }

 private:
  float cap_ = 1.0F;
  float inverse_ = 1.0F;
};

// It passes over a NaN, which spoils the row through the sum of the exponentials instead.
struct Larger {
  SAMEBITS_HD float operator()(float a, float b) const {
#ifdef __CUDA_ARCH__
    return fmaxf(a, b);
#else
    return b > a || is_nan(a) ? b : a;
#endif
  }
};

SAMEBITS_HD float softmax_term(float x, float largest) { return exp_of_nonpositive(x - largest); }

// A row's values, from its largest and the tree of its terms. That is at least 1, or NaN.
class Softmax {
 public:
  Softmax() = default;
  SAMEBITS_HD Softmax(float largest, float terms) : largest_(largest), inverse_(1.0F / terms) {}
  SAMEBITS_HD float operator()(float x) const { return softmax_term(x, largest_) * inverse_; }

 private:
  float largest_;
  float inverse_;
};

class LogSoftmax {
 public:
  LogSoftmax() = default;
  SAMEBITS_HD LogSoftmax(float largest, float terms)
      : largest_(largest), log_(log_of_normal(terms)) {}
  SAMEBITS_HD float operator()(float x) const { return (x - largest_) - log_; }

 private:
  float largest_;
  float log_;
};

}  // namespace samebits::arith
