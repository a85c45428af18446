#include "core/fail.h"
#include "ops/checks.h"
#include "ops/problems.h"

namespace samebits {
namespace {

using Producer = RowProblem::Producer;
using Sink = RowProblem::Sink;

// What an operation has of these. Their leading dimensions are x's, but for a summary of scales.
struct Operands {
  const ConstView* second = nullptr;
  const View* out = nullptr;
  const View* total = nullptr;
  const View* summary = nullptr;
  Scheme scheme = Scheme::kToken;
  Activation activation{};
};

RowProblem rows_of(Producer producer, Sink sink, const ConstView& x, const Operands& others) {
  RowProblem problem;
  problem.producer = producer;
  problem.sink = sink;
  problem.scheme = others.scheme;
  problem.activation = others.activation;
  problem.width = x.shape[-1];
  problem.x = along_row(&x);
  problem.second = along_row(others.second);
  problem.out = along_row(others.out);
  problem.total = along_row(others.total);
  if (const View* summary = others.summary) {
    problem.summary = {summary->data, summary->dtype,
                       has_groups(others.scheme) ? summary->strides[-1] : 0};
  }
  const bool banded = others.scheme == Scheme::kBlock;
  if (banded) problem.matrix_rows = x.rank() > 1 ? x.shape[-2] : 1;
  if (banded && x.rank() > 1) problem.band_stride = others.summary->strides[-2];
  for (int dim = 0; dim < x.rank() - 1; ++dim) {
    const auto stride = [&](const auto* view) { return view ? view->strides[dim] : 0; };
    const bool shares = has_one_scale(others.scheme) || (banded && dim == x.rank() - 2);
    problem.rows.append(x.shape[dim], {x.strides[dim], stride(others.second), stride(others.out),
                                       stride(others.total), shares ? 0 : stride(others.summary)});
  }
  return problem;
}

void check_rows(const Checks& check, const ConstView& x) {
  check.input("x", x);
  check.has_dimensions("x", x);
  check.floating("x", x);
}

// Calls `visit` with each view that an operation writes for `out`.
template <class Visit>
void for_each_written(const RowOutput& out, Visit visit) {
  if (const auto* plain = std::get_if<View>(&out)) return visit(*plain);
  const auto& quantized = std::get<QuantizedView>(out);
  visit(quantized.data);
  if (quantized.scheme != Scheme::kStatic) visit(quantized.scale);
}

void check_output(const Checks& check, const RowOutput& out, const ConstView& x) {
  if (const auto* plain = std::get_if<View>(&out)) {
    check.output("out", *plain, x.shape);
    check.dtype("out", *plain, x.dtype);
    return;
  }
  const auto& quantized = std::get<QuantizedView>(out);
  check.output("data", quantized.data, x.shape);
  check.quantized("", quantized);
  check.output("scale", quantized.scale, quantized.scale.shape);
  check.apart(quantized.data, "scale", quantized.scale);
}

// For a producer whose values have x's shape and type, and are stored or quantized.
std::optional<RowProblem> fused_problem(const Checks& check, Producer producer,
                                        const RowOutput& out, const ConstView& x,
                                        Operands others = {},
                                        std::string_view second_name = "residual") {
  check_output(check, out, x);
  for_each_written(out, [&](const View& view) {
    check.same_or_apart(view, "x", x);
    if (others.second == nullptr) return;
    check.same_or_apart(view, second_name, *others.second);
  });
  const auto* quantized = std::get_if<QuantizedView>(&out);
  if (quantized == nullptr) {
    if (x.count() == 0) return std::nullopt;
    others.out = &std::get<View>(out);
    return rows_of(producer, Sink::kStore, x, others);
  }
  if (others.total != nullptr) check.apart(*others.total, "scale", quantized->scale);
  const Scheme scheme = quantized->scheme;
  if (x.count() == 0 && (scheme == Scheme::kStatic || quantized->scale.count() == 0)) {
    return std::nullopt;
  }
  others.out = &quantized->data;
  others.summary = &quantized->scale;
  others.scheme = scheme;
  RowProblem problem = rows_of(producer, Sink::kQuantize, x, others);
  if (x.count() == 0 && scheme == Scheme::kTensor) {  // one row of nothing, to write the scale
    problem.rows = {};
    problem.width = 0;
  }
  return problem;
}

std::optional<RowProblem> binary_problem(const Checks& check, Producer producer, const View& out,
                                         const ConstView& x, std::string_view name,
                                         const ConstView& second, Activation activation = {}) {
  check_rows(check, x);
  check.input(name, second);
  check.shape(name, second, x.shape);
  check.dtype(name, second, x.dtype);
  return fused_problem(check, producer, out, x, {.second = &second, .activation = activation},
                       name);
}

LayerNormOptions without_bias(const NormOptions& options) {
  return {.weight = options.weight, .eps = options.eps, .zero_centered = options.zero_centered};
}

std::optional<RowProblem> norm_problem(const Checks& check, Norm norm, const RowOutput& out,
                                       const ConstView& x, const Operands& others,
                                       const LayerNormOptions& options) {
  check_rows(check, x);
  if (others.second != nullptr) {
    check.input("residual", *others.second);
    check.shape("residual", *others.second, x.shape);
    check.dtype("residual", *others.second, x.dtype);
    check.output("total", *others.total, x.shape);
    check.dtype("total", *others.total, x.dtype);
    check.same_or_apart(*others.total, "x", x);
    check.same_or_apart(*others.total, "residual", *others.second);
  }
  const ConstView* weight = options.weight ? &*options.weight : nullptr;
  const ConstView* bias = options.bias ? &*options.bias : nullptr;
  const float eps = check.eps(options.eps);
  const bool is_affine = norm == Norm::kLayer || (options.zero_centered && weight != nullptr);
  const Producer plain = others.second != nullptr ? Producer::kAddRmsNorm : Producer::kRmsNorm;
  auto problem = fused_problem(check, is_affine ? Producer::kAffineNorm : plain, out, x, others);
  const auto check_parameter = [&](std::string_view name, const ConstView& parameter) {
    check.input(name, parameter);
    check.floating(name, parameter);
    check.shape(name, parameter, {x.shape[-1]});
    if (others.total != nullptr) check.apart(*others.total, name, parameter);
    for_each_written(out, [&](const View& view) { check.apart(view, name, parameter); });
  };
  if (weight != nullptr) check_parameter("weight", *weight);
  if (bias != nullptr) check_parameter("bias", *bias);
  if (weight != nullptr && bias != nullptr) check.dtype("bias", *bias, weight->dtype);
  if (others.total != nullptr) {
    for_each_written(out, [&](const View& view) { check.apart(view, "total", *others.total); });
  }
  if (!problem) return std::nullopt;
  problem->eps = eps;
  problem->centers = norm == Norm::kLayer;
  problem->weight = along_row(weight);
  problem->bias = along_row(bias);
  problem->weight.dtype = problem->bias.dtype = (weight ? problem->weight : problem->bias).dtype;
  if (is_affine && (options.zero_centered || weight == nullptr)) problem->weight_offset = 1.0F;
  return problem;
}

std::optional<RowProblem> exponential_problem(const Checks& check, Producer producer,
                                              const View& out, const ConstView& x) {
  check_rows(check, x);
  check.output("out", out, x.shape);
  if (out.dtype != DType::kFloat32) check.dtype("out", out, x.dtype);
  check.same_or_apart(out, "x", x);
  if (x.count() == 0) return std::nullopt;
  return rows_of(producer, Sink::kStore, x, {.out = &out});
}

std::optional<RowProblem> reduction_problem(const Checks& check, const View& out,
                                            const ConstView& x, std::optional<std::int64_t> count) {
  check_rows(check, x);
  check.output("out", out, Dims(std::span(x.shape.begin(), x.shape.end() - 1)));
  check.floating("out", out);
  check.apart(out, "x", x);
  if (count.value_or(0) < 0) fail(check.op(), "count={}; it must be at least 0", *count);
  if (out.count() == 0) return std::nullopt;
  RowProblem problem = rows_of(Producer::kIdentity, Sink::kMean, x, {.summary = &out});
  problem.count = count.value_or(problem.width);
  return problem;
}

}  // namespace

std::optional<RowProblem> activation_problem(Device device, Activation activation,
                                             const RowOutput& out, const ConstView& x) {
  const ActivationInfo& info = Checks("activate", device).activation(activation);
  const Checks check(info.name, device);
  check_rows(check, x);
  if (!info.is_gated) {
    return fused_problem(check, Producer::kActivation, out, x, {.activation = activation});
  }
  const std::int64_t width = check.gated_width(x);
  const ConstView up = x.narrow(-1, width, width);
  auto problem = fused_problem(check, Producer::kActivation, out, x.narrow(-1, 0, width),
                               {.second = &up, .activation = activation}, "x");
  for_each_written(out, [&](const View& view) { check.same_or_apart(view, "x", x); });
  return problem;
}

std::optional<RowProblem> activation_problem(Device device, Activation activation, const View& out,
                                             const ConstView& x, const ConstView& up) {
  const Checks check(Checks("activate", device).gated_activation(activation).name, device);
  return binary_problem(check, Producer::kActivation, out, x, "up", up, activation);
}

std::optional<RowProblem> softcap_problem(Device device, const View& out, const ConstView& x,
                                          double cap) {
  const Checks check("softcap", device);
  check_rows(check, x);
  const arith::Softcap softcap = check.softcap(cap);
  auto problem = fused_problem(check, Producer::kSoftcap, out, x);
  if (problem) problem->softcap = softcap;
  return problem;
}

std::optional<RowProblem> add_problem(Device device, const View& out, const ConstView& x,
                                      const ConstView& residual) {
  return binary_problem({"add", device}, Producer::kAdd, out, x, "residual", residual);
}

std::optional<RowProblem> rms_norm_problem(Device device, const RowOutput& out, const ConstView& x,
                                           const NormOptions& options) {
  return norm_problem({"rms_norm", device}, Norm::kRms, out, x, {}, without_bias(options));
}

std::optional<RowProblem> add_rms_norm_problem(Device device, const RowOutput& out,
                                               const View& total, const ConstView& x,
                                               const ConstView& residual,
                                               const NormOptions& options) {
  return norm_problem({"add_rms_norm", device}, Norm::kRms, out, x,
                      {.second = &residual, .total = &total}, without_bias(options));
}

std::optional<RowProblem> layer_norm_problem(Device device, const RowOutput& out,
                                             const ConstView& x, const LayerNormOptions& options) {
  return norm_problem({"layer_norm", device}, Norm::kLayer, out, x, {}, options);
}

std::optional<RowProblem> add_layer_norm_problem(Device device, const RowOutput& out,
                                                 const View& total, const ConstView& x,
                                                 const ConstView& residual,
                                                 const LayerNormOptions& options) {
  return norm_problem({"add_layer_norm", device}, Norm::kLayer, out, x,
                      {.second = &residual, .total = &total}, options);
}

std::optional<RowProblem> softmax_problem(Device device, const View& out, const ConstView& x) {
  return exponential_problem({"softmax", device}, Producer::kSoftmax, out, x);
}

std::optional<RowProblem> log_softmax_problem(Device device, const View& out, const ConstView& x) {
  return exponential_problem({"log_softmax", device}, Producer::kLogSoftmax, out, x);
}

std::optional<RowProblem> sum_problem(Device device, const View& out, const ConstView& x) {
  return reduction_problem({"sum", device}, out, x, 1);
}

std::optional<RowProblem> mean_problem(Device device, const View& out, const ConstView& x,
                                       const MeanOptions& options) {
  return reduction_problem({"mean", device}, out, x, options.count);
}

std::optional<RowProblem> quantize_problem(Device device, const QuantizedView& out,
                                           const ConstView& x) {
  const Checks check("quantize", device);
  check_rows(check, x);
  return fused_problem(check, Producer::kIdentity, out, x);
}

std::optional<RowProblem> dequantize_problem(Device device, const View& out,
                                             const ConstQuantizedView& x) {
  const Checks check("dequantize", device);
  check.quantized("", x);
  check.output("out", out, x.data.shape);
  check.floating("out", out);
  check.apart(out, "data", x.data);
  check.apart(out, "scale", x.scale);
  if (out.count() == 0) return std::nullopt;
  const View scale{const_cast<void*>(x.scale.data), x.scale.dtype, device, x.scale.shape,
                   x.scale.strides};
  return rows_of(Producer::kDequantize, Sink::kStore, x.data,
                 {.out = &out, .summary = &scale, .scheme = x.scheme});
}

std::optional<RowProblem> round_to_mxfp8_problem(const View& out, const ConstView& x) {
  if (out.count() == 0) return std::nullopt;
  return rows_of(Producer::kIdentity, Sink::kRoundToMxfp8, x,
                 {.out = &out, .scheme = Scheme::kMxfp8});
}

}  // namespace samebits
