// One value's step of AdamW. It is bound by memory, so it does without FMAs.
#pragma once

#include <cmath>

#include "arith/formats.h"

namespace samebits::arith {

struct AdamWValue {
  float master;
  float mean;
  float mean_square;
  float largest;  // for AMSGrad
};

// A step's settings, each worked out in fp64 and rounded.
struct AdamW {
  float sign;        // of the gradient
  float decay;       // 1 - learning rate * weight decay
  float new_mean;    // 1 - beta1
  float old_square;  // beta2
  float new_square;  // 1 - beta2
  float unbias;      // 1 / sqrt(1 - beta2^step)
  float step_size;   // learning rate / (1 - beta1^step)
  float eps;
  bool keeps_largest;

  // `weight` is a value of T.
  template <class T>
  SAMEBITS_HD AdamWValue step(AdamWValue v, float weight, float given) const {
    const float gradient = given * sign;
    const bool is_current = sizeof(T) == 2 && to_bits(round_to<T>(v.master)) == to_bits(weight);
    const float master = is_current ? v.master : weight;
    v.mean = v.mean + new_mean * (gradient - v.mean);
    v.mean_square = old_square * v.mean_square + new_square * gradient * gradient;
    v.largest = keeps_largest && v.largest > v.mean_square ? v.largest : v.mean_square;
    v.master = master * decay - step_size * (v.mean / (sqrtf(v.largest) * unbias + eps));
    return v;
  }
};

}  // namespace samebits::arith
