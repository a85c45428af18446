#include "samebits/scalar.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <vector>

#include "arith/activations.h"
#include "arith/chain.h"
#include "arith/formulas.h"
#include "arith/quantization.h"
#include "core/dispatch.h"
#include "core/fail.h"
#include "core/float_environment.h"
#include "ops/checks.h"
#include "ops/problems.h"
#include "ops/product.h"
#include "ops/scalar_tree.h"
#include "samebits/tensor.h"

namespace samebits::scalar {
namespace {

using GemmOffsets = IndexSpace<GemmProblem::kOperands>::Offsets;

// One shard of one output, before its addend.
template <class In>
float shard_sum(const GemmProblem& p, const GemmOffsets& offsets, std::int64_t row,
                std::int64_t column, std::int64_t shard) {
  const auto chain = [&](std::int64_t k, std::int64_t length) {
    if (length == 0) return 0.0F;
    const In* x = static_cast<const In*>(p.x.data) + offsets.of[GemmProblem::kX];
    const In* w = static_cast<const In*>(p.w.data) + offsets.of[GemmProblem::kW];
    return arith::chain<In>(0.0F, x + p.x.at(row, k), p.x.column_stride, w + p.w.at(column, k),
                            p.w.column_stride, length);
  };
  const std::int64_t first = shard * p.shard_length();
  if (p.format == Format::kPlain) return chain(first, p.shard_length());

  const auto x_scale = [&](std::int64_t k) {
    return p.x_scales_of(offsets).at<float>(row, k / kGroupColumns);
  };
  const auto w_scale = [&](std::int64_t k) {
    return p.w_scales.at<float>(column, k / kGroupColumns);
  };
  const std::int64_t end = first + p.shard_length();
  float total = 0.0F;
  for (std::int64_t k = first; k < end; k += arith::kFp8ChainLength) {
    const float part = chain(k, std::min<std::int64_t>(arith::kFp8ChainLength, end - k));
    total = p.scales_each_chain
                ? arith::join_scaled_chain(total, part, arith::chain_scale(x_scale(k), w_scale(k)))
                : total + part;
  }
  return p.scales_each_chain ? total : arith::scale_sum(total, x_scale(0), w_scale(0));
}

template <class In, class Out>
void multiply(const GemmProblem& p, std::int64_t item) {
  const GemmOffsets offsets = p.batch.offsets(item);
  Out* out = static_cast<Out*>(p.out.data) + offsets.of[GemmProblem::kOut];
  std::vector<Out> partials(p.shards);
  for (std::int64_t column = 0; column < p.n; ++column) {
    for (std::int64_t row = 0; row < p.m; ++row) {
      for (std::int64_t shard = 0; shard < p.shards; ++shard) {
        float total = shard_sum<In>(p, offsets, row, column, shard);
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
  with_any(operand.dtype, [&]<class T>(T) {
    for (std::int64_t i = 0; i < width; ++i) {
      values[i] = arith::widen(static_cast<const T*>(operand.data)[offset + i * operand.stride]);
    }
  });
  return values;
}

void write(const RowOperand<void>& operand, std::int64_t offset, const std::vector<float>& values) {
  with_any(operand.dtype, [&]<class T>(T) {
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      static_cast<T*>(operand.data)[offset + i * operand.stride] = arith::narrow<T>(values[i]);
    }
  });
}

template <class Formula>
void apply_softmax(std::vector<float>& values) {
  const float largest = std::accumulate(values.begin(), values.end(), -INFINITY, arith::Larger{});
  const float terms = tree_of(values, [&](float x) { return arith::softmax_term(x, largest); });
  std::ranges::transform(values, values.begin(), Formula(largest, terms));
}

void apply_affine_norm(const RowProblem& p, std::vector<float>& values) {
  const auto or_zeros = [&](const RowOperand<const void>& parameter) {
    return parameter.data != nullptr ? read(parameter, 0, p.width) : std::vector(p.width, 0.0F);
  };
  const auto weight = or_zeros(p.weight);
  const auto bias = or_zeros(p.bias);
  const float mean = p.centers ? arith::row_mean(tree_of(values, std::identity{}), p.width) : 0.0F;
  const float squares = tree_of(values, [&](float x) { return (x - mean) * (x - mean); });
  const arith::Moments moments{mean, arith::inverse_rms(squares, p.width, p.eps)};
  for (std::int64_t i = 0; i < p.width; ++i) {
    values[i] = arith::normalize_affine(values[i], moments, weight[i] + p.weight_offset, bias[i]);
  }
}

template <class Scale>
Scale& scale_at(const RowProblem& p, const RowProblem::Offsets& offsets, std::int64_t column) {
  return p.scale<Scale>(offsets, column >> group_shift(p.scheme));
}

template <class T>
void run_row(const RowProblem& p, const RowProblem::Offsets& row) {
  using Producer = RowProblem::Producer;
  const auto& offsets = row.of;
  auto values = read(p.x, offsets[RowProblem::kX], p.width);
  const auto second = read(p.second, offsets[RowProblem::kSecond], p.second.data ? p.width : 0);
  for (std::int64_t i = 0; i < p.width; ++i) {
    float& value = values[i];
    if (p.producer == Producer::kActivation) {
      value = arith::with_activation(p.activation, [&]<Activation kWhich>() {
        return arith::kIsGated<kWhich> ? arith::gated<kWhich, T>(value, second[i])
                                       : arith::activate<kWhich>(value);
      });
    }
    if (p.producer == Producer::kSoftcap) value = p.softcap(value);
    if (p.total.data != nullptr) value = arith::round_to<T>(value + second[i]);
    if (p.producer != Producer::kDequantize) continue;
    value = with_scale(p.scheme, [&]<class Scale>(Scale) {
      return arith::dequantize<T>(value, scale_at<Scale>(p, row, i));
    });
  }
  if (p.total.data != nullptr) write(p.total, offsets[RowProblem::kTotal], values);
  if (p.producer == Producer::kRmsNorm || p.producer == Producer::kAddRmsNorm) {
    const auto weight =
        p.weight.data != nullptr ? read(p.weight, 0, p.width) : std::vector(p.width, 1.0F);
    const float inverse =
        arith::inverse_rms(tree_of(values, [](float x) { return x * x; }), p.width, p.eps);
    for (std::int64_t i = 0; i < p.width; ++i) {
      values[i] = arith::normalize<T>(values[i], inverse, weight[i]);
    }
  }
  if (p.producer == Producer::kAffineNorm) apply_affine_norm(p, values);
  if (p.producer == Producer::kSoftmax) apply_softmax<arith::Softmax>(values);
  if (p.producer == Producer::kLogSoftmax) apply_softmax<arith::LogSoftmax>(values);

  if (p.sink == RowProblem::Sink::kMean) {
    return write(p.summary, offsets[RowProblem::kSummary],
                 {arith::row_mean(tree_of(values, std::identity{}), p.count)});
  }
  write(p.out, offsets[RowProblem::kOut], values);
}

// Values share a scale where they have the same address for it.
template <class Scale>
void quantize_rows(const RowProblem& p) {
  std::map<Scale*, std::uint32_t> amax;
  for (std::int64_t row = 0; p.scheme != Scheme::kStatic && row < p.rows.count; ++row) {
    const auto offsets = p.offsets(row);
    const auto values = read(p.x, offsets.of[RowProblem::kX], p.width);
    for (std::int64_t i = 0; i < std::max<std::int64_t>(p.width, 1); ++i) {
      std::uint32_t& largest = amax[&scale_at<Scale>(p, offsets, i)];
      if (i < p.width) largest = std::max(largest, arith::magnitude_bits(values[i]));
    }
  }
  for (const auto& [scale, largest] : amax) *scale = arith::scale_of<Scale>(largest);
  for (std::int64_t row = 0; row < p.rows.count; ++row) {
    const auto offsets = p.offsets(row);
    auto values = read(p.x, offsets.of[RowProblem::kX], p.width);
    for (std::int64_t i = 0; i < p.width; ++i) {
      values[i] *= arith::multiplier_of(scale_at<Scale>(p, offsets, i));
    }
    write(p.out, offsets.of[RowProblem::kOut], values);
  }
}

void run(const std::optional<RowProblem>& problem) {
  const FloatEnvironment environment;
  if (problem && problem->sink == RowProblem::Sink::kQuantize) {
    return with_scale(problem->scheme, [&]<class Scale>(Scale) { quantize_rows<Scale>(*problem); });
  }
  for (std::int64_t row = 0; problem && row < problem->rows.count; ++row) {
    with_float(problem->value_dtype(),
               [&]<class T>(T) { run_row<T>(*problem, problem->offsets(row)); });
  }
}

void run(const std::optional<GemmProblem>& problem) {
  const FloatEnvironment environment;
  for (std::int64_t item = 0; problem && item < problem->batch.count; ++item) {
    with_any(problem->x.dtype, [&]<class In>(In) {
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

void linear(const View& out, const ConstQuantizedView& x, const ConstQuantizedView& weight,
            const LinearOptions& options) {
  check_operands({"linear", kCpu}, out, x, weight, options);
  if (weight.scheme != Scheme::kMxfp8) return run(fp8_problem(out, x, weight, options));
  const auto widened = [](const ConstQuantizedView& operand) {
    Tensor wide(operand.data.shape, DType::kBFloat16);
    dequantize(wide, operand);
    return wide;
  };
  linear(out, widened(x), widened(weight), options);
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

void layer_norm(const View& out, const ConstView& x, const LayerNormOptions& options) {
  run(layer_norm_problem(kCpu, out, x, options));
}

void add_layer_norm(const View& out, const View& total, const ConstView& x,
                    const ConstView& residual, const LayerNormOptions& options) {
  run(add_layer_norm_problem(kCpu, out, total, x, residual, options));
}

void activate(Activation activation, const View& out, const ConstView& x) {
  run(activation_problem(kCpu, activation, out, x));
}

void relu2(const View& out, const ConstView& x) { activate(Activation::kRelu2, out, x); }

void silu_mul(const View& out, const ConstView& x) { activate(Activation::kSiluMul, out, x); }

void softcap(const View& out, const ConstView& x, double cap) {
  run(softcap_problem(kCpu, out, x, cap));
}

void softmax(const View& out, const ConstView& x) { run(softmax_problem(kCpu, out, x)); }

void log_softmax(const View& out, const ConstView& x) { run(log_softmax_problem(kCpu, out, x)); }

void sum(const View& out, const ConstView& x) { run(sum_problem(kCpu, out, x)); }

void mean(const View& out, const ConstView& x, const MeanOptions& options) {
  run(mean_problem(kCpu, out, x, options));
}

void quantize(const QuantizedView& out, const ConstView& x) { run(quantize_problem(kCpu, out, x)); }

void dequantize(const View& out, const ConstQuantizedView& x) {
  run(dequantize_problem(kCpu, out, x));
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
  if (from.dtype == DType::kFloat8E8M0 || to.dtype == DType::kFloat8E8M0) {
    fail(check.op(), "e8m0 is for scales only; expected bf16, fp16, fp32 or e4m3");
  }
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
