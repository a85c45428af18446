#include "cli/pipeline_oracle.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>

#include "cli/digest.h"
#include "cli/oracle.h"
#include "samebits/scalar.h"

namespace samebits::cli {
namespace {

using Rows = std::vector<std::vector<float>>;

ConstView view_of(const std::vector<float>& row) {
  return {row.data(), DType::kFloat32, Device::cpu(), {1, std::ssize(row)}};
}

// Adds neighbours level by level, rounding each sum to the type of `out`; an odd last one moves up.
void tree(const View& out, Rows parts) {
  scalar::convert(out, view_of(parts[0]));
  for (std::size_t step = 1; step < parts.size(); step *= 2) {
    for (std::size_t left = 0; left + step < parts.size(); left += 2 * step) {
      std::ranges::transform(parts[left], parts[left + step], parts[left].begin(), std::plus{});
      scalar::convert(out, view_of(parts[left]));
      parts[left] = widened(out);
    }
  }
}

std::vector<double> exact_row(const Rows& parts, const std::vector<float>& weight, float eps) {
  std::vector<double> row(weight.size());
  for (const auto& part : parts) std::ranges::transform(row, part, row.begin(), std::plus{});
  const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
  const double rms = std::sqrt(squares / static_cast<double>(row.size()) + eps);
  for (std::size_t i = 0; i < row.size(); ++i) row[i] *= weight[i] / rms;
  return row;
}

struct ShardCheck {
  bool is_same = false;
  double squared_error = 0;
  double squared_size = 0;
};

ShardCheck check_shard(const Pipeline& p, const PipelineInputs& inputs, const Shards& output,
                       int rank) {
  const std::int64_t first = rank * p.shard_rows();
  const ConstView data = output.data.view().narrow(0, first, p.shard_rows());
  const ConstView scale = p.fp8_out ? output.scale.view().narrow(0, rank, 1) : output.scale;
  const double factor = p.fp8_out ? widened(scale)[0] : 1.0;
  const std::vector<float> weight = widened(inputs.norm_weight);
  ShardCheck check;
  Tensor plain(data.shape, p.dtype);
  for (std::int64_t row = 0; row < p.shard_rows(); ++row) {
    if (first + row >= p.m) {
      tree(plain.view().narrow(0, row, 1), {std::vector<float>(p.n)});
      continue;
    }
    Rows parts;
    for (const ConstView x : inputs.partials) parts.push_back(widened(x.narrow(0, first + row, 1)));
    tree(plain.view().narrow(0, row, 1), parts);
    const std::vector<double> exact = exact_row(parts, weight, p.eps);
    const std::vector<float> values = widened(data.narrow(0, row, 1));
    for (std::size_t i = 0; i < exact.size(); ++i) {
      const double error = values[i] * factor - exact[i];
      check.squared_error += error * error;
      check.squared_size += exact[i] * exact[i];
    }
  }
  Shards expected(p, 1);
  scalar::rms_norm(p.fp8_out ? plain : expected.data, plain, {inputs.norm_weight.view(), p.eps});
  if (p.fp8_out) scalar::quantize({expected.data, expected.scale, Scheme::kTensor}, plain);
  check.is_same = digest_of({data, scale}) == digest_of({expected.data, expected.scale});
  return check;
}

}  // namespace

PipelineCheck check_pipeline(const Pipeline& pipeline, const PipelineInputs& inputs,
                             const Shards& output) {
  std::vector<std::future<ShardCheck>> shards;
  shards.reserve(pipeline.world_size);
  for (int rank = 0; rank < pipeline.world_size; ++rank) {
    shards.push_back(std::async([&, rank] { return check_shard(pipeline, inputs, output, rank); }));
  }
  PipelineCheck result;
  ShardCheck all;
  for (int rank = 0; rank < pipeline.world_size; ++rank) {
    const ShardCheck shard = shards[rank].get();
    if (!shard.is_same && !result.wrong_rank) result.wrong_rank = rank;
    all.squared_error += shard.squared_error;
    all.squared_size += shard.squared_size;
  }
  result.error = all.squared_error == 0 ? 0 : std::sqrt(all.squared_error / all.squared_size);
  return result;
}

}  // namespace samebits::cli
