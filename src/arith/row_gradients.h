// The gradients of the row operations. The CPU and the GPU differ only in their Row, which has:
//
//   tree(map)   the tree of map(point) over the row
//   write(map)  rounds and stores map(point): x's gradient, or a GatedGradients
#pragma once

#include <cmath>
#include <cstdint>

#include "arith/activations.h"
#include "arith/formulas.h"

namespace samebits::arith {

// One column of a row.
struct Point {
  float x;
  float gradient;  // of the result
  float third;     // what a gate multiplies, or a second gradient of x; 0 if there is none
  float weight;    // 1 if there is none
  std::int64_t column;
};

struct GatedGradients {
  float of_gate;
  float of_up;
};

template <Activation kWhich, class Row>
SAMEBITS_HD void activation_gradient(Row& row) {
  row.write([](const Point& p) {
    if constexpr (kIsGated<kWhich>) {
      return GatedGradients{p.gradient * p.third * slope<kWhich>(p.x),
                            p.gradient * activate<kWhich>(p.x)};
    } else {
      return p.gradient * slope<kWhich>(p.x);
    }
  });
}

// Returns the row's inverse_rms.
template <class Row>
SAMEBITS_HD float rms_norm_gradient(Row& row, std::int64_t width, float eps) {
  const float inverse = inverse_rms(row.tree([](const Point& p) { return p.x * p.x; }), width, eps);
  const float along = row_mean(
      row.tree([=](const Point& p) { return p.gradient * p.weight * (p.x * inverse); }), width);
  row.write([=](const Point& p) {
    return fmaf(fmaf(-(p.x * inverse), along, p.gradient * p.weight), inverse, p.third);
  });
  return inverse;
}

// A norm's weight has the tree of these over the rows as its gradient.
SAMEBITS_HD float norm_weight_term(float gradient, float x, float inverse_rms) {
  return gradient * (x * inverse_rms);
}

// In these two, x is the result.
template <class Row>
SAMEBITS_HD void softmax_gradient(Row& row) {
  const float mean = row_mean(row.tree([](const Point& p) { return p.gradient * p.x; }), 1);
  row.write([=](const Point& p) { return p.x * (p.gradient - mean); });
}

template <class Row>
SAMEBITS_HD void log_softmax_gradient(Row& row) {
  const float total = row_mean(row.tree([](const Point& p) { return p.gradient; }), 1);
  row.write([=](const Point& p) { return fmaf(-exp(p.x), total, p.gradient); });
}

}  // namespace samebits::arith
