#include "cli/cases.h"

#include <algorithm>

#include "cli/case_memory.h"
#include "cli/delta_cases.h"
#include "cli/expert_cases.h"
#include "cli/seeded.h"
#include "core/format.h"
#include "samebits/samebits.h"

namespace samebits::cli {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp16 = DType::kFloat16;
constexpr DType kFp32 = DType::kFloat32;
constexpr double kCap = 30;  // of "softcap"

// These digests are the promise that a release keeps its predecessors' bits. Add cases; never
// change one. The tests compute each again from the reference.
constexpr Case kCases[] = {
#include "cli/stored_cases.inc"
};

Tensor add_on_host(const ConstView& a, const ConstView& b) {
  std::vector<float> sums(a.count());
  std::vector<float> others(a.count());
  const View wide{sums.data(), kFp32, Device::cpu(), a.shape};
  scalar::convert(wide, Tensor::copy_of(a, Device::cpu()));
  scalar::convert({others.data(), kFp32, Device::cpu(), a.shape},
                  Tensor::copy_of(b, Device::cpu()));
  std::ranges::transform(sums, others, sums.begin(), std::plus{});
  Tensor total(a.shape, a.dtype);
  scalar::convert(total, wide);
  return total;
}

// Part `index` of a case's op, or nothing.
std::string_view part_of(std::string_view op, int index) {
  for (; index > 0; --index) {
    if (op.find('/') == std::string_view::npos) return {};
    op.remove_prefix(op.find('/') + 1);
  }
  return op.substr(0, op.find('/'));
}

std::optional<Scheme> scheme_of(std::string_view op, int index) {
  for (const Scheme scheme : {Scheme::kToken, Scheme::kStatic, Scheme::kTensor, Scheme::kGroup,
                              Scheme::kBlock, Scheme::kMxfp8}) {
    if (to_string(scheme) == part_of(op, index)) return scheme;
  }
  return std::nullopt;
}

std::optional<ActivationInfo> activation_named(std::string_view name) {
  const auto* found = std::ranges::find(kActivations, name, &ActivationInfo::name);
  return found == kActivations.end() ? std::nullopt : std::optional(*found);
}

class Evaluator : public CaseMemory {
 public:
  Evaluator(const Case& c, const Evaluation& how)
      : CaseMemory(c, how), op_(part_of(c.op, 0)), activation_(activation_named(op_)) {}

  std::vector<Tensor> run() {
    const ConstView a = rows_of(seeded({case_.m, case_.k}, case_.dtype, 1, case_.exponent));
    if (op_ == "linear" || op_ == "addmm") {
      multiply(a);
    } else if (op_ == "attention_backward") {
      attend_backward(a);
    } else if (op_ == "embedding_backward") {
      embed_backward(a);
    } else if (op_.starts_with("logprobs")) {
      score(a);
    } else if (op_.ends_with("_backward")) {
      differentiate(a);
    } else if (op_ == "attention") {
      attend(a);
    } else if (op_ == "rope") {
      rotate(a);
    } else if (op_ == "sample") {
      draw(a);
    } else if (op_.ends_with("softmax") || op_ == "sum" || op_ == "mean") {
      reduce(a);
    } else {
      transform(a);
    }
    return results();
  }

 private:
  void multiply(const ConstView& a) {
    const ConstView b = place(seeded({case_.n, case_.k}, case_.dtype, 2, -3));
    const ConstView bias = place(seeded({case_.n}, case_.dtype, 3, case_.exponent - 3));
    const View out = result({rows_, case_.n}, case_.dtype);
    if (op_ == "linear") {
      const LinearOptions options{bias, case_.shards};
      if (scheme_of(case_.op, 1)) return multiply_quantized(out, a, b, options);
      return how_.device ? linear(out, a, b, {}, options) : scalar::linear(out, a, b, options);
    }
    const MatmulOptions options{.addend = bias, .alpha = 0.3, .beta = -1.7};
    const ConstView right = b.transpose(0, 1);
    how_.device ? matmul(out, a, right, {}, options) : scalar::matmul(out, a, right, options);
  }

  void multiply_quantized(const View& out, const ConstView& a, const ConstView& b,
                          LinearOptions options) {
    const ConstQuantizedView x = quantized(a, *scheme_of(case_.op, 1));
    const ConstQuantizedView weight = quantized(b, *scheme_of(case_.op, 2));
    if (!how_.device) return scalar::linear(out, x, weight, options);
    options.workspace = workspace(linear_workspace_bytes(a, weight));
    case_.is_fused() && !how_.unfused ? linear(out, a, weight, {}, options)
                                      : linear(out, x, weight, {}, options);
  }

  // As [1, 1, rows, k].
  template <class Void>
  static BasicView<Void> as_one_head(const BasicView<Void>& rows) {
    return {rows.data, rows.dtype, rows.device, {1, 1, rows.shape[0], rows.shape[1]}};
  }

  AttentionOptions attention_variant(std::int64_t heads) {
    const std::string_view variant = part_of(case_.op, 1);
    AttentionOptions options;
    if (!variant.empty()) options.window = case_.n / 2;
    if (variant != "cap") return options;
    options.softcap = 3;
    options.sinks = place(seeded({heads}, kFp32, 5, 1));
    return options;
  }

  // The case's rows are the last m of n tokens.
  void attend(const ConstView& a) {
    const std::int64_t keys = case_.n - case_.m + how_.first_row.value_or(0) + rows_;
    const auto first_of = [&](std::uint64_t seed) {
      return as_one_head(
          place(seeded({case_.n, case_.k}, case_.dtype, seed, 0)).narrow(0, 0, keys));
    };
    const ConstView q = as_one_head(a);
    const ConstView k = first_of(2);
    const ConstView v = first_of(3);
    const View out = as_one_head(result(a.shape, a.dtype));
    AttentionOptions options = attention_variant(1);
    if (!how_.device) return scalar::attention(out, q, k, v, options);
    options.workspace = workspace(attention_workspace_bytes(q, k, v, options));
    attention(out, q, k, v, {}, options);
  }

  // Each of the case's rows is a sequence of n tokens, with two heads of queries and one of keys.
  void attend_backward(const ConstView& a) {
    const std::int64_t size = case_.k / case_.n / 2;
    const auto heads = [&]<class Void>(const BasicView<Void>& rows) {
      const Dims shape{rows_, rows.shape[1] / case_.n / size, case_.n, size};
      return BasicView<Void>{rows.data, rows.dtype, rows.device, shape};
    };
    const ConstView q = heads(a);
    const ConstView k = heads(drawn(2, case_.k / 2));
    const ConstView v = heads(drawn(3, case_.k / 2));
    const ConstView gradient = heads(drawn(4, case_.k));
    const View out = scratch(q.shape, q.dtype);
    const View lse = result({rows_, case_.n, 2}, kFp32);
    AttentionGradients of{result(q.shape, q.dtype), result(k.shape, q.dtype),
                          result(v.shape, q.dtype)};
    const AttentionPass pass{q, k, v, out, lse};
    AttentionOptions options = attention_variant(2);
    if (options.sinks) of.of_sinks = result(lse.shape, kFp32);
    if (!how_.device) {
      scalar::attention(out, lse, q, k, v, options);
      return scalar::attention_backward(of, gradient, pass, options);
    }
    options.workspace = workspace(attention_workspace_bytes(q, k, v, options));
    attention(out, lse, q, k, v, {}, options);
    options.workspace = workspace(attention_backward_workspace_bytes(pass, options));
    attention_backward(of, gradient, pass, {}, options);
  }

  // Row i is of token i / n.
  void embed_backward(const ConstView& a) {
    const IndexView tokens{multiples_of(1, case_.n), device_, {rows_}};
    const IndexView order{multiples_of(1), device_, {rows_}};
    const View of_weight = result({rows_, case_.k}, a.dtype);
    how_.device ? embedding_backward(of_weight, a, tokens, order, {})
                : scalar::embedding_backward(of_weight, a, tokens, order);
  }

  // Row i has the token i * n. Each result serves as the other's gradient.
  void score(const ConstView& a) {
    const IndexView tokens{multiples_of(case_.n), device_, {rows_}};
    const LogprobOptions options{.temperature = 0.7};
    const View entropies = result({rows_}, kFp32);
    const Scores out{result({rows_}, kFp32), scratch({rows_, 2}, kFp32), entropies};
    how_.device ? logprobs(out, a, tokens, {}, options) : scalar::logprobs(out, a, tokens, options);
    if (op_ == "logprobs") return;
    const ScoreGradients given{entropies, out.normalizers, entropies, out.logprobs};
    const View of_logits = result(a.shape, a.dtype);
    how_.device ? logprobs_backward(of_logits, given, a, tokens, 0, {}, options)
                : scalar::logprobs_backward(of_logits, given, a, tokens, 0, options);
  }

  // Unless n is 0, a norm's weight gets its gradient too.
  void differentiate(const ConstView& a) {
    const auto activation = activation_named(op_.substr(0, op_.rfind('_')));
    const ConstView gradient = drawn(4, activation && activation->is_gated ? case_.k / 2 : case_.k);
    const View of_x = result(a.shape, a.dtype);
    if (activation) {
      return how_.device ? activate_backward(activation->activation, of_x, gradient, a, {})
                         : scalar::activate_backward(activation->activation, of_x, gradient, a);
    }
    if (op_ == "softmax_backward") {
      return how_.device ? softmax_backward(of_x, gradient, a, {})
                         : scalar::softmax_backward(of_x, gradient, a);
    }
    if (op_ == "log_softmax_backward") {
      return how_.device ? log_softmax_backward(of_x, gradient, a, {})
                         : scalar::log_softmax_backward(of_x, gradient, a);
    }
    if (op_ == "softcap_backward") {
      return how_.device ? softcap_backward(of_x, gradient, a, kCap, {})
                         : scalar::softcap_backward(of_x, gradient, a, kCap);
    }
    const NormOptions norm = norm_options();
    NormGradientOptions options{.weight = norm.weight,
                                .of_total = residual(),
                                .workspace = workspace(rms_norm_backward_workspace_bytes(a)),
                                .zero_centered = norm.zero_centered};
    if (case_.n != 0) options.of_weight = result({case_.k}, a.dtype);
    if (op_has("layer_norm")) {
      return how_.device ? layer_norm_backward(of_x, gradient, a, {}, options)
                         : scalar::layer_norm_backward(of_x, gradient, a, options);
    }
    how_.device ? rms_norm_backward(of_x, gradient, a, {}, options)
                : scalar::rms_norm_backward(of_x, gradient, a, options);
  }

  // Row i of the case has i * step / divisor.
  const std::int32_t* multiples_of(std::int64_t step, std::int64_t divisor = 1) {
    std::vector<std::int32_t> numbers(rows_);
    for (std::int64_t i = 0; i < rows_; ++i) {
      numbers[i] = static_cast<std::int32_t>((how_.first_row.value_or(0) + i) * step / divisor);
    }
    return static_cast<std::int32_t*>(place({numbers.data(), kFp32, Device::cpu(), {rows_}}).data);
  }

  // Row i is at position i * n.
  void rotate(const ConstView& a) {
    const IndexView positions{multiples_of(case_.n), device_, {1, rows_}};
    const ConstView frequencies = place(seeded({case_.k / 2}, kFp32, 2, -2));
    const ConstView q = as_one_head(a).transpose(1, 2);
    const View out = as_one_head(result(a.shape, a.dtype)).transpose(1, 2);
    const View none = out.narrow(2, 0, 0);
    how_.device ? rope(out, none, q, none, positions, frequencies, {})
                : scalar::rope(out, none, q, none, positions, frequencies);
  }

  // Row i has the seed -i, and is at position i. Unless n is 0, it is top_k, and every filter is
  // on.
  void draw(const ConstView& a) {
    const IndexView seeds{multiples_of(-1), device_, {rows_}};
    const IndexView positions{multiples_of(1), device_, {rows_}};
    SampleOptions options{.temperature = 0.7};
    if (case_.n > 0) options = {0.7, case_.n, 0.6, 0.01};
    const auto count = static_cast<std::size_t>(rows_);
    const Samples out{{static_cast<std::int64_t*>(result({rows_, 2}, kFp32).data), count},
                      {static_cast<float*>(result({rows_}, kFp32).data), count}};
    how_.device ? sample(out, a, seeds, positions, {}, options)
                : scalar::sample(out, a, seeds, positions, options);
  }

  void transform(const ConstView& a) {
    Dims shape = a.shape;
    if (activation_ && activation_->is_gated) shape[-1] /= 2;
    const auto scheme = op_ == "quantize" ? scheme_of(case_.op, 1).value_or(Scheme::kToken)
                                          : scheme_of(case_.op, 1);
    if (op_ == "dequantize") {
      const View out = result(shape, a.dtype);
      const ConstQuantizedView x = quantized(a, *scheme);
      return how_.device ? dequantize(out, x, {}) : scalar::dequantize(out, x);
    }
    if (op_ == "softcap") {
      const View out = result(shape, a.dtype);
      return how_.device ? softcap(out, a, kCap, {}) : scalar::softcap(out, a, kCap);
    }
    if (!scheme) return produce(result(shape, a.dtype), a);
    const QuantizedView out = blank(shape, *scheme);
    keep(out.data);
    if (scheme != Scheme::kStatic) keep(out.scale);
    if (op_ == "quantize") return fill(out, a);
    if (how_.device && !how_.unfused) return run_kernel(out, a);
    const View plain = scratch(shape, a.dtype);
    produce(plain, a);
    fill(out, plain);
  }

  bool op_has(std::string_view part) const { return op_.find(part) != std::string_view::npos; }

  NormOptions norm_options() {
    return {.weight = place(seeded({case_.k}, case_.dtype, 3, -3, 1)),
            .zero_centered = op_has("_1p")};
  }

  LayerNormOptions layer_norm_options() {
    const NormOptions norm = norm_options();
    return {norm.weight, place(seeded({case_.k}, case_.dtype, 5, -3)), norm.eps,
            norm.zero_centered};
  }

  ConstView residual() { return rows_of(seeded({case_.m, case_.k}, case_.dtype, 2, -3)); }

  void produce(const View& out, const ConstView& a) {
    if (how_.device) return run_kernel(out, a);
    if (activation_) return scalar::activate(activation_->activation, out, a);
    const bool centers = op_has("layer_norm");
    if (!op_.starts_with("add_")) {
      return centers ? scalar::layer_norm(out, a, layer_norm_options())
                     : scalar::rms_norm(out, a, norm_options());
    }
    const View total = result(a.shape, a.dtype);
    centers ? scalar::add_layer_norm(out, total, a, residual(), layer_norm_options())
            : scalar::add_rms_norm(out, total, a, residual(), norm_options());
  }

  template <class Out>
  void run_kernel(const Out& out, const ConstView& a) {
    if (activation_) return activate(activation_->activation, out, a, {});
    const bool centers = op_has("layer_norm");
    const auto normalize = [&](const ConstView& x) {
      centers ? layer_norm(out, x, {}, layer_norm_options()) : rms_norm(out, x, {}, norm_options());
    };
    if (!op_.starts_with("add_")) return normalize(a);
    const View total = result(a.shape, a.dtype);
    if (!how_.unfused) {
      return centers ? add_layer_norm(out, total, a, residual(), {}, layer_norm_options())
                     : add_rms_norm(out, total, a, residual(), {}, norm_options());
    }
    copy(total, add_on_host(a, residual()), {});
    normalize(total);
  }

  void reduce(const ConstView& a) {
    const View out = result(op_.ends_with("softmax") ? a.shape : Dims{rows_}, a.dtype);
    if (op_ == "softmax") return how_.device ? softmax(out, a, {}) : scalar::softmax(out, a);
    if (op_ == "sum") return how_.device ? sum(out, a, {}) : scalar::sum(out, a);
    if (op_ == "mean") return how_.device ? mean(out, a, {}) : scalar::mean(out, a);
    how_.device ? log_softmax(out, a, {}) : scalar::log_softmax(out, a);
  }

  std::string_view op_;
  std::optional<ActivationInfo> activation_;
};

}  // namespace

std::string Case::name() const {
  return formatted("{} {} m={} n={} k={} shards={} exponent={}", op, to_string(dtype), m, n, k,
                   shards, exponent);
}

bool Case::is_fused() const {
  const std::string_view name = part_of(op, 0);
  const auto scheme = scheme_of(op, 1);
  if (name == "experts") return true;
  if (name == "linear")
    return scheme == Scheme::kGroup || scheme == Scheme::kMxfp8;  // of a plain x
  return name.starts_with("add_") || (scheme && !name.ends_with("quantize"));
}

bool Case::mixes_rows() const {
  if (op == "embedding_backward" || op == "experts_backward" ||
      (op.find("norm") != std::string_view::npos && n != 0))
    return true;
  return scheme_of(op, 1) == Scheme::kTensor || scheme_of(op, 1) == Scheme::kBlock;
}

bool Case::is_fp8_product() const {
  const bool multiplies = part_of(op, 0) == "linear" || part_of(op, 0) == "experts";
  return multiplies && scheme_of(op, 1).value_or(Scheme::kMxfp8) != Scheme::kMxfp8;
}

std::span<const Case> stored_cases() { return kCases; }

std::vector<Tensor> evaluate(const Case& c, const Evaluation& how) {
  if (c.op.starts_with("delta_net")) return evaluate_delta_net(c, how);
  return c.op.starts_with("experts") ? evaluate_experts(c, how) : Evaluator(c, how).run();
}

}  // namespace samebits::cli
