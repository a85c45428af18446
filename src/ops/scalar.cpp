#include "samebits/scalar.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "arith/chain.h"
#include "arith/formulas.h"
#include "core/dispatch.h"
#include "core/float_environment.h"
#include "ops/checks.h"
#include "ops/problems.h"

namespace samebits::scalar {
namespace {

// The tree to the letter of its definition, unlike the kernels' streaming forms of it.
template <class T>
T tree_of(std::vector<T>& parts) {
  for (std::size_t count = parts.size(); count > 1; count = (count + 1) / 2) {
    for (std::size_t i = 0; i < count; i += 2) {
      parts[i / 2] = i + 1 < count ? arith::add(parts[i], parts[i + 1]) : parts[i];
    }
  }
  return parts.front();
}

template <class In, class Out>
void multiply(const GemmProblem& p, std::int64_t item) {
  const auto offsets = p.batch.offsets(item);
  const In* x = static_cast<const In*>(p.x.data) + offsets.of[GemmProblem::kX];
  const In* w = static_cast<const In*>(p.w.data) + offsets.of[GemmProblem::kW];
  Out* out = static_cast<Out*>(p.out.data) + offsets.of[GemmProblem::kOut];
  std::vector<Out> partials(p.shards);
  for (std::int64_t column = 0; column < p.n; ++column) {
    for (std::int64_t row = 0; row < p.m; ++row) {
      for (std::int64_t shard = 0; shard < p.shards; ++shard) {
        const std::int64_t k = shard * p.shard_length();
        float total =
            p.k == 0 ? 0.0F
                     : arith::chain(0.0F, x + p.x.at(row, k), p.x.column_stride,
                                    w + p.w.at(column, k), p.w.column_stride, p.shard_length());
        if (shard == 0 && p.joins()) {
          const std::int64_t at = offsets.of[GemmProblem::kAddend] + p.addend.at(row, column);
          total = arith::join_addend(
              total, p.alpha, p.beta,
              p.has_addend() ? load_float(p.addend.data, p.addend.dtype, at) : 0.0F);
        }
        partials[shard] = arith::narrow<Out>(total);
      }
      out[p.out.at(row, column)] = tree_of(partials);
    }
  }
}

std::vector<float> read(const RowOperand<const void>& operand, std::int64_t offset,
                        std::int64_t width) {
  std::vector<float> values(width);
  for (std::int64_t i = 0; i < width; ++i) {
    values[i] = load_float(operand.data, operand.dtype, offset + i * operand.stride);
  }
  return values;
}

void write(const RowOperand<void>& operand, std::int64_t offset, const std::vector<float>& values) {
  with_any(operand.dtype, [&]<class T>(T) {
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      static_cast<T*>(operand.data)[offset + i * operand.stride] = arith::narrow<T>(values[i]);
    }
  });
}

template <class Map>
float tree_of(std::vector<float> values, Map map) {
  std::ranges::transform(values, values.begin(), map);
  return values.empty() ? 0.0F : tree_of(values);
}

template <class Formula>
void apply_softmax(std::vector<float>& values) {
  const float largest = std::accumulate(values.begin(), values.end(), -INFINITY, arith::Larger{});
  const float terms = tree_of(values, [&](float x) { return arith::softmax_term(x, largest); });
  std::ranges::transform(values, values.begin(), Formula(largest, terms));
}

template <class T>
void run_row(const RowProblem& p, std::int64_t row) {
  using Producer = RowProblem::Producer;
  const auto [offsets] = p.rows.offsets(row);
  auto values = read(p.x, offsets[RowProblem::kX], p.width);
  if (p.producer == Producer::kAddRmsNorm) {
    const auto residual = read(p.residual, offsets[RowProblem::kResidual], p.width);
    for (std::int64_t i = 0; i < p.width; ++i)
      values[i] = arith::round_to<T>(values[i] + residual[i]);
    write(p.total, offsets[RowProblem::kTotal], values);
  }
  if (p.producer == Producer::kRmsNorm || p.producer == Producer::kAddRmsNorm) {
    const auto weight =
        p.weight.data != nullptr ? read(p.weight, 0, p.width) : std::vector(p.width, 1.0F);
    const float inverse =
        arith::inverse_rms(tree_of(values, [](float x) { return x * x; }), p.width, p.eps);
    for (std::int64_t i = 0; i < p.width; ++i) {
      values[i] = arith::normalize<T>(values[i], inverse, weight[i]);
    }
  }
  if (p.producer == Producer::kSoftmax) apply_softmax<arith::Softmax>(values);
  if (p.producer == Producer::kLogSoftmax) apply_softmax<arith::LogSoftmax>(values);

  if (p.sink == RowProblem::Sink::kMean) {
    return write(p.per_row, offsets[RowProblem::kPerRow],
                 {arith::row_mean(tree_of(values, std::identity{}), p.count)});
  }
  if (p.sink == RowProblem::Sink::kQuantizeToken) {
    std::uint32_t amax = 0;
    for (const float value : values) amax = std::max(amax, arith::magnitude_bits(value));
    const float scale = arith::fp8_scale(amax);
    write(p.per_row, offsets[RowProblem::kPerRow], {scale});
    for (float& value : values) value *= arith::fp8_multiplier(scale);
  }
  write(p.out, offsets[RowProblem::kOut], values);
}

void run(const std::optional<RowProblem>& problem) {
  const FloatEnvironment environment;
  for (std::int64_t row = 0; problem && row < problem->rows.count; ++row) {
    with_float(problem->x.dtype, [&]<class T>(T) { run_row<T>(*problem, row); });
  }
}

void run(const std::optional<GemmProblem>& problem) {
  const FloatEnvironment environment;
  for (std::int64_t item = 0; problem && item < problem->batch.count; ++item) {
    with_float(problem->x.dtype, [&]<class In>(In) {
      with_float(problem->out.dtype, [&]<class Out>(Out) { multiply<In, Out>(*problem, item); });
    });
  }
}

constexpr Device kCpu = Device::cpu();

}  // namespace

void linear(const View& out, const ConstView& x, const ConstView& weight,
            const LinearOptions& options) {
  run(linear_problem(kCpu, out, x, weight, options));
}

void matmul(const View& out, const ConstView& a, const ConstView& b, const MatmulOptions& options) {
  run(matmul_problem(kCpu, out, a, b, options));
}

void rms_norm(const View& out, const ConstView& x, const NormOptions& options) {
  run(rms_norm_problem(kCpu, out, x, options));
}

void add_rms_norm(const View& out, const View& total, const ConstView& x, const ConstView& residual,
                  const NormOptions& options) {
  run(add_rms_norm_problem(kCpu, out, total, x, residual, options));
}

void softmax(const View& out, const ConstView& x) { run(softmax_problem(kCpu, out, x)); }

void log_softmax(const View& out, const ConstView& x) { run(log_softmax_problem(kCpu, out, x)); }

void sum(const View& out, const ConstView& x) { run(sum_problem(kCpu, out, x)); }

void mean(const View& out, const ConstView& x, const MeanOptions& options) {
  run(mean_problem(kCpu, out, x, options));
}

void quantize(const QuantizedView& out, const ConstView& x) { run(quantize_problem(kCpu, out, x)); }

void convert(const View& to, const ConstView& from) {
  const Checks check("convert", Device::cpu());
  ConstView bytes = from;  // checked as bytes, which need no alignment
  bytes.dtype = DType::kFloat8E4M3;
  check.input("from", bytes);
  check.contiguous("from", from);
  check.output("to", to, from.shape);
  check.contiguous("to", to);
  check.apart(to, "from", from);
  const FloatEnvironment environment;
  with_any(from.dtype, [&]<class From>(From value) {
    with_any(to.dtype, [&]<class To>(To) {
      for (std::int64_t i = 0, count = from.count(); i < count; ++i) {
        std::memcpy(&value, static_cast<const std::byte*>(from.data) + i * sizeof(From),
                    sizeof(From));
        static_cast<To*>(to.data)[i] = arith::narrow<To>(arith::widen(value));
      }
    });
  });
}

}  // namespace samebits::scalar
