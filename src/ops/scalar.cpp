#include "samebits/scalar.h"

#include <algorithm>
#include <cstring>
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
        if (shard == 0 && p.has_addend()) {
          const std::int64_t at = offsets.of[GemmProblem::kAddend] + p.addend.at(row, column);
          total = arith::join_addend(total, p.alpha, p.beta,
                                     load_float(p.addend.data, p.addend.dtype, at));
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

}  // namespace

void linear(const View& out, const ConstView& x, const ConstView& weight,
            const LinearOptions& options) {
  const auto problem = linear_problem(Device::cpu(), out, x, weight, options);
  if (!problem) return;
  const FloatEnvironment environment;
  with_half(x.dtype, [&]<class In>(In) {
    with_float(out.dtype, [&]<class Out>(Out) {
      for (std::int64_t item = 0; item < problem->batch.count; ++item) {
        multiply<In, Out>(*problem, item);
      }
    });
  });
}

void rms_norm(const View& out, const ConstView& x, const NormOptions& options) {
  const auto problem = rms_norm_problem(Device::cpu(), out, x, options);
  if (!problem) return;
  const RowProblem& p = *problem;
  const FloatEnvironment environment;
  const auto weight = options.weight ? read(p.weight, 0, p.width) : std::vector(p.width, 1.0F);
  for (std::int64_t row = 0; row < p.rows.count; ++row) {
    const auto offsets = p.rows.offsets(row);
    const auto values = read(p.x, offsets.of[RowProblem::kX], p.width);
    auto squares = values;
    for (float& square : squares) square *= square;
    const float inverse = arith::inverse_rms(tree_of(squares), p.width, p.eps);
    for (std::int64_t i = 0; i < p.width; ++i) {
      const float y = with_float(
          x.dtype, [&]<class T>(T) { return arith::normalize<T>(values[i], inverse, weight[i]); });
      store_float(p.out.data, p.out.dtype, offsets.of[RowProblem::kOut] + i * p.out.stride, y);
    }
  }
}

void quantize(const QuantizedView& out, const ConstView& x) {
  const auto problem = quantize_problem(Device::cpu(), out, x);
  if (!problem) return;
  const RowProblem& p = *problem;
  const FloatEnvironment environment;
  for (std::int64_t row = 0; row < p.rows.count; ++row) {
    const auto offsets = p.rows.offsets(row);
    const auto values = read(p.x, offsets.of[RowProblem::kX], p.width);
    std::uint32_t amax = 0;
    for (const float value : values) amax = std::max(amax, arith::magnitude_bits(value));
    const float scale = p.scale[offsets.of[RowProblem::kScale]] = arith::fp8_scale(amax);
    for (std::int64_t i = 0; i < p.width; ++i) {
      static_cast<arith::E4M3*>(p.out.data)[offsets.of[RowProblem::kOut] + i * p.out.stride] =
          arith::narrow<arith::E4M3>(values[i] * arith::fp8_multiplier(scale));
    }
  }
}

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
