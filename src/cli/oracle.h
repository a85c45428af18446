// What the layer's result is checked against, on rows spread from its first to its last.
#pragma once

#include <optional>
#include <vector>

#include "cli/layer.h"

namespace samebits::cli {

// The values of a contiguous view on the CPU.
std::vector<float> widened(const ConstView& view);

// The layer in float64.
class Float64Oracle {
 public:
  Float64Oracle(const Layer& layer, const Inputs& inputs);

  std::int64_t rows() const { return std::ssize(rows_); }
  // |output - exact| / |exact|, in the Euclidean norm.
  double error(const Output& output) const;

 private:
  std::vector<std::int64_t> rows_;
  std::vector<std::vector<double>> exact_;
};

// The layer in the scalar arithmetic, on one rank.
class ScalarOracle {
 public:
  ScalarOracle(const Layer& layer, const Inputs& inputs);

  std::int64_t rows() const { return std::ssize(rows_); }
  // The first row of `output` whose bits differ.
  std::optional<std::int64_t> first_difference(const Output& output) const;

 private:
  std::vector<std::int64_t> rows_;
  Output expected_;
};

}  // namespace samebits::cli
