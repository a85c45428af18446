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

template <class Row>
SAMEBITS_HD void softcap_gradient(Row& row, Softcap softcap) {
  row.write([=](const Point& p) { return p.gradient * softcap.slope(p.x); });
}

// Of LayerNorm if it `centers`, and otherwise of RMSNorm, whose two means are 0.
template <class Row>
SAMEBITS_HD Moments norm_gradient(Row& row, std::int64_t width, float eps, bool centers,
                                  float weight_offset) {
  const auto weighted = [=](const Point& p) { return p.gradient * (p.weight + weight_offset); };
  const float mean = centers ? row_mean(row.tree([](const Point& p) { return p.x; }), width) : 0.0F;
  const float shift = centers ? row_mean(row.tree(weighted), width) : 0.0F;
  const float squares = row.tree([=](const Point& p) { return (p.x - mean) * (p.x - mean); });
  const Moments moments{mean, inverse_rms(squares, width, eps)};
  const float along = row_mean(
      row.tree([=](const Point& p) { return weighted(p) * moments.standardize(p.x); }), width);
  row.write([=](const Point& p) {
    return fmaf(fmaf(-moments.standardize(p.x), along, weighted(p) - shift), moments.inverse,
                p.third);
  });
  return moments;
}

// A norm's weight has the tree of these over the rows as its gradient.
SAMEBITS_HD float norm_weight_term(float gradient, float x, Moments moments) {
  return gradient * moments.standardize(x);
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
