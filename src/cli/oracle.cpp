#include "cli/oracle.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "samebits/scalar.h"

namespace samebits::cli {
namespace {

// As many rows as `products` multiplications pay for, and at least the first and the last.
std::vector<std::int64_t> sample_rows(const Layer& layer, std::int64_t products) {
  constexpr std::int64_t kCostOfAColumn = 64;  // whatever K is
  const std::int64_t affordable = products / layer.n / (layer.k + kCostOfAColumn);
  std::vector<std::int64_t> rows(std::min(layer.m, std::max<std::int64_t>(affordable, 2)));
  for (std::int64_t i = 1; i < std::ssize(rows); ++i) {
    rows[i] = i * (layer.m - 1) / (std::ssize(rows) - 1);
  }
  return rows;
}

std::vector<float> row_of(const ConstView& matrix, std::int64_t row) {
  return widened(matrix.narrow(0, row, 1));
}

bool same_row(const ConstView& a, std::int64_t a_row, const ConstView& b, std::int64_t b_row) {
  const ConstView first = a.narrow(0, a_row, 1);
  return first.count() == 0 ||
         std::memcmp(first.data, b.narrow(0, b_row, 1).data, first.bytes()) == 0;
}

}  // namespace

std::vector<float> widened(const ConstView& view) {
  std::vector<float> values(view.count());
  scalar::convert({values.data(), DType::kFloat32, Device::cpu(), view.shape}, view);
  return values;
}

Float64Oracle::Float64Oracle(const Layer& layer, const Inputs& inputs)
    : rows_(sample_rows(layer, std::int64_t{1} << 26)),
      exact_(rows_.size(), std::vector<double>(layer.n)) {
  std::vector<std::vector<float>> xs;
  xs.reserve(rows_.size());
  for (const std::int64_t row : rows_) xs.push_back(row_of(inputs.x, row));
  for (std::int64_t column = 0; column < layer.n; ++column) {
    const std::vector<float> w = row_of(inputs.weight, column);
    for (std::size_t i = 0; i < xs.size(); ++i) {
      exact_[i][column] = std::inner_product(w.begin(), w.end(), xs[i].begin(), 0.0, std::plus{},
                                             std::multiplies<double>{});
    }
  }
  const std::vector<float> norm_weight = widened(inputs.norm_weight);
  for (std::vector<double>& row : exact_) {
    const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    const double rms = std::sqrt(squares / static_cast<double>(layer.n) + layer.eps);
    for (std::int64_t column = 0; column < layer.n; ++column)
      row[column] *= norm_weight[column] / rms;
  }
}

double Float64Oracle::error(const Output& output) const {
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    const std::vector<float> values = row_of(output.data, rows_[i]);
    const std::vector<float> scale = row_of(output.scale, rows_[i]);
    for (std::size_t column = 0; column < values.size(); ++column) {
      const double value = values[column] * (scale.empty() ? 1.0 : scale[0]);
      difference += std::pow(value - exact_[i][column], 2);
      size += std::pow(exact_[i][column], 2);
    }
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

ScalarOracle::ScalarOracle(const Layer& layer, const Inputs& inputs)
    : rows_(sample_rows(layer, std::int64_t{1} << 28)), expected_(layer, std::ssize(rows_)) {
  Tensor product({1, layer.n}, layer.dtype);
  for (std::int64_t i = 0; i < rows(); ++i) {
    const View data = expected_.data.view().narrow(0, i, 1);
    scalar::linear(product, inputs.x.view().narrow(0, rows_[i], 1), inputs.weight,
                   {.shards = layer.shards});
    scalar::rms_norm(layer.fp8_out ? product.view() : data, product,
                     {.weight = inputs.norm_weight.view(), .eps = layer.eps});
    if (layer.fp8_out) scalar::quantize({data, expected_.scale.view().narrow(0, i, 1)}, product);
  }
}

std::optional<std::int64_t> ScalarOracle::first_difference(const Output& output) const {
  for (std::int64_t i = 0; i < rows(); ++i) {
    if (!same_row(output.data, rows_[i], expected_.data, i) ||
        !same_row(output.scale, rows_[i], expected_.scale, i)) {
      return rows_[i];
    }
  }
  return std::nullopt;
}

}  // namespace samebits::cli
