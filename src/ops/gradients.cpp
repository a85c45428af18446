// The backward passes of the row operations and of an embedding: their checks, and their calls.
#include "samebits/gradients.h"

#include "core/fail.h"
#include "ops/backends.h"
#include "ops/checks.h"
#include "ops/problems.h"
#include "ops/sum_checks.h"
#include "ops/workspace.h"

namespace samebits {
namespace {

using Formula = RowGradientProblem::Formula;

struct Input {
  std::string_view name;
  const ConstView* view = nullptr;
};

// The inputs have x's shape and type.
std::optional<RowGradientProblem> rows_of(const Checks& check, Formula formula, const View& of_x,
                                          const Input& x, const Input& gradient,
                                          const Input& third = {}) {
  check.input(x.name, *x.view);
  check.has_dimensions(x.name, *x.view);
  check.floating(x.name, *x.view);
  const Dims& shape = x.view->shape;
  check.output("the output", of_x, shape);
  check.floating("the output", of_x);
  for (const auto& [name, view] : {x, gradient, third}) {
    if (view == nullptr) continue;
    check.input(name, *view);
    check.shape(name, *view, shape);
    check.dtype(name, *view, x.view->dtype);
    check.same_or_apart(of_x, name, *view);
  }
  if (of_x.count() == 0) return std::nullopt;
  RowGradientProblem p;
  p.formula = formula;
  p.row.width = shape[-1];
  p.row.x = along_row(x.view);
  p.row.second = along_row(gradient.view);
  p.row.out = along_row(&of_x);
  p.third = along_row(third.view);
  const Dims dense = contiguous_strides(shape);
  for (int dim = 0; dim < shape.size() - 1; ++dim) {
    const auto stride = [&](const Input& in) { return in.view ? in.view->strides[dim] : 0; };
    p.row.rows.append(shape[dim], {stride(x), stride(gradient), of_x.strides[dim], stride(third),
                                   dense[dim] / shape[-1]});
  }
  return p;
}

std::optional<RowGradientProblem> gated_problem(const Checks& check, Activation activation,
                                                const View& of_gate, const View& of_up,
                                                const ConstView& gradient, const ConstView& gate,
                                                const ConstView& up) {
  auto problem = rows_of(check, Formula::kActivation, of_gate, {"x", &gate},
                         {"gradient", &gradient}, {"up", &up});
  check.dtype("of_x", of_gate, gate.dtype);
  check.output("of_up", of_up, gate.shape);
  check.dtype("of_up", of_up, gate.dtype);
  if (of_up.strides != of_gate.strides) {
    fail(check.op(), "of_up has strides {}; expected those of of_x, {}", to_string(of_up.strides),
         to_string(of_gate.strides));
  }
  check.apart(of_up, "of_x", of_gate);
  for (const ConstView& input : {gradient, gate, up}) check.same_or_apart(of_up, "an input", input);
  if (!problem) return std::nullopt;
  problem->row.activation = activation;
  problem->of_up = of_up.data;
  return problem;
}

// What a norm's weight needs on the way to its gradient.
struct WeightScratch {
  View moments;
  View parts;

  WeightScratch(Workspace& workspace, const ConstView& x) {
    const std::int64_t rows = x.count() == 0 ? 0 : x.count() / x.shape[-1];
    moments = workspace.take({rows, 2}, DType::kFloat32);
    parts = workspace.take({ceil_div(rows, RowGradientProblem::kPartRows), x.shape[-1]},
                           DType::kFloat32);
  }
};

void run(Device device, const std::optional<RowGradientProblem>& problem, Stream stream) {
  if (problem) backend_for(device).row_gradients(*problem, stream);
}

std::string_view backward_name(Norm norm) {
  return norm == Norm::kRms ? "rms_norm_backward" : "layer_norm_backward";
}

void norm_backward(Norm norm, const View& of_x, const ConstView& gradient, const ConstView& x,
                   Stream stream, const NormGradientOptions& options) {
  auto problem = norm_gradient_problem(x.device, norm, of_x, gradient, x, options);
  if (!options.of_weight && !options.weight_sums) return run(x.device, problem, stream);
  const Checks check(backward_name(norm), x.device);
  const ConstView tensors[] = {of_x, gradient, x, options.of_weight.value_or(of_x)};
  Workspace workspace =
      Workspace::checked(check, options.workspace, rms_norm_backward_workspace_bytes(x), tensors);
  const WeightScratch scratch(workspace, x);
  if (problem) problem->moments = static_cast<arith::Moments*>(scratch.moments.data);
  if (options.of_weight) {
    if (problem) problem->weight_parts = static_cast<float*>(scratch.parts.data);
    run(x.device, problem, stream);
    return sum(*options.of_weight, scratch.parts.transpose(0, 1), stream);
  }
  RowTerms terms = checked_row_terms(check, *options.weight_sums, gradient, {.factors = x});
  if (!problem) return;
  terms.moments = problem->moments;
  run(x.device, problem, stream);
  backend_for(x.device).training_step(terms, stream);
}

}  // namespace

std::optional<RowGradientProblem> activation_gradient_problem(Device device, Activation activation,
                                                              const View& of_x,
                                                              const ConstView& gradient,
                                                              const ConstView& x) {
  const Checks check("activate_backward", device);
  const ActivationInfo& info = check.activation(activation);
  check.input("x", x);
  check.has_dimensions("x", x);
  check.output("of_x", of_x, x.shape);
  check.dtype("of_x", of_x, x.dtype);
  if (!info.is_gated) {
    auto problem = rows_of(check, Formula::kActivation, of_x, {"x", &x}, {"gradient", &gradient});
    if (problem) problem->row.activation = activation;
    return problem;
  }
  const std::int64_t width = check.gated_width(x);
  return gated_problem(check, activation, of_x.narrow(-1, 0, width), of_x.narrow(-1, width, width),
                       gradient, x.narrow(-1, 0, width), x.narrow(-1, width, width));
}

void activate_backward(Activation activation, const View& of_x, const ConstView& gradient,
                       const ConstView& x, Stream stream) {
  run(x.device, activation_gradient_problem(x.device, activation, of_x, gradient, x), stream);
}

void activate_backward(Activation activation, const View& of_x, const View& of_up,
                       const ConstView& gradient, const ConstView& x, const ConstView& up,
                       Stream stream) {
  const Checks check("activate_backward", x.device);
  check.gated_activation(activation);
  run(x.device, gated_problem(check, activation, of_x, of_up, gradient, x, up), stream);
}

void silu_mul_backward(const View& of_x, const View& of_up, const ConstView& gradient,
                       const ConstView& x, const ConstView& up, Stream stream) {
  const Checks check("silu_mul_backward", x.device);
  run(x.device, gated_problem(check, Activation::kSiluMul, of_x, of_up, gradient, x, up), stream);
}

std::optional<RowGradientProblem> softcap_gradient_problem(Device device, const View& of_x,
                                                           const ConstView& gradient,
                                                           const ConstView& x, double cap) {
  const Checks check("softcap_backward", device);
  const arith::Softcap softcap = check.softcap(cap);
  auto problem = rows_of(check, Formula::kSoftcap, of_x, {"x", &x}, {"gradient", &gradient});
  if (problem) problem->row.softcap = softcap;
  return problem;
}

void softcap_backward(const View& of_x, const ConstView& gradient, const ConstView& x, double cap,
                      Stream stream) {
  run(x.device, softcap_gradient_problem(x.device, of_x, gradient, x, cap), stream);
}

std::optional<RowGradientProblem> norm_gradient_problem(Device device, Norm norm, const View& of_x,
                                                        const ConstView& gradient,
                                                        const ConstView& x,
                                                        const NormGradientOptions& options) {
  const Checks check(backward_name(norm), device);
  auto problem = rows_of(check, Formula::kNorm, of_x, {"x", &x}, {"gradient", &gradient},
                         {"of_total", options.of_total ? &*options.of_total : nullptr});
  if (const auto& weight = options.weight) {
    check.input("weight", *weight);
    check.floating("weight", *weight);
    check.shape("weight", *weight, {x.shape[-1]});
    check.apart(of_x, "weight", *weight);
    if (problem) problem->row.weight = along_row(&*weight);
    if (problem && options.zero_centered) problem->row.weight_offset = 1.0F;
  }
  if (const auto& of_weight = options.of_weight) {
    check.output("of_weight", *of_weight, {x.shape[-1]});
    check.floating("of_weight", *of_weight);
    check.apart(*of_weight, "of_x", of_x);
    if (options.weight_sums) fail(check.op(), "give of_weight or weight_sums, not both");
  }
  if (options.of_weight || options.weight_sums) {
    // They are read again after `of_x` is written.
    check.apart(of_x, "x", x);
    check.apart(of_x, "gradient", gradient);
  }
  const float eps = check.eps(options.eps);
  if (problem) problem->row.eps = eps;
  if (problem) problem->row.centers = norm == Norm::kLayer;
  return problem;
}

std::int64_t rms_norm_backward_workspace_bytes(const ConstView& x) {
  Checks("rms_norm_backward", x.device).has_dimensions("x", x);
  Workspace workspace(x.device);
  const WeightScratch scratch(workspace, x);
  return workspace.used();
}

void rms_norm_backward(const View& of_x, const ConstView& gradient, const ConstView& x,
                       Stream stream, const NormGradientOptions& options) {
  norm_backward(Norm::kRms, of_x, gradient, x, stream, options);
}

void layer_norm_backward(const View& of_x, const ConstView& gradient, const ConstView& x,
                         Stream stream, const NormGradientOptions& options) {
  norm_backward(Norm::kLayer, of_x, gradient, x, stream, options);
}

std::optional<RowGradientProblem> softmax_gradient_problem(Device device, Formula formula,
                                                           const View& of_x,
                                                           const ConstView& gradient,
                                                           const ConstView& y) {
  const Checks check(formula == Formula::kSoftmax ? "softmax_backward" : "log_softmax_backward",
                     device);
  return rows_of(check, formula, of_x, {"y", &y}, {"gradient", &gradient});
}

void softmax_backward(const View& of_x, const ConstView& gradient, const ConstView& y,
                      Stream stream) {
  run(y.device, softmax_gradient_problem(y.device, Formula::kSoftmax, of_x, gradient, y), stream);
}

void log_softmax_backward(const View& of_x, const ConstView& gradient, const ConstView& y,
                          Stream stream) {
  run(y.device, softmax_gradient_problem(y.device, Formula::kLogSoftmax, of_x, gradient, y),
      stream);
}

std::optional<RowGradientProblem> score_gradient_problem(
    Device device, const View& of_logits, const ScoreGradients& gradients, const ConstView& logits,
    const IndexView& tokens, std::int64_t first_token, const LogprobOptions& options) {
  const Checks check("logprobs_backward", device);
  if (logits.rank() != 2 || first_token < 0) {
    fail(check.op(), "logits has shape {}, from token {}; expected [rows, tokens], from 0 or later",
         to_string(logits.shape), first_token);
  }
  if (gradients.entropies.has_value() != gradients.of_entropies.has_value()) {
    fail(check.op(), "give both entropies and of_entropies, or neither");
  }
  const auto rows_alone = rows_of(check, Formula::kLogprobs, of_logits, {"logits", &logits}, {});
  RowGradientProblem p = rows_alone.value_or(RowGradientProblem{});
  const std::int64_t rows = logits.shape[0];
  p.tokens = check.indices("tokens", tokens, {rows});
  p.first_token = first_token;
  p.temperature = check.setting("temperature", options.temperature, rows, arith::kLargest<float>);
  p.of_logprobs = check.numbers("of_logprobs", gradients.of_logprobs, rows);
  const ConstView& normalizers = gradients.normalizers;
  check.input("normalizers", normalizers);
  check.shape("normalizers", normalizers, {rows, 2});
  check.dtype("normalizers", normalizers, DType::kFloat32);
  if (gradients.entropies && gradients.of_entropies) {
    p.entropies = check.numbers("entropies", *gradients.entropies, rows);
    p.of_entropies = check.numbers("of_entropies", *gradients.of_entropies, rows);
  }
  if (!rows_alone) return std::nullopt;
  p.tops = {0.0F, static_cast<const float*>(normalizers.data), normalizers.strides[0]};
  p.log_totals = {0.0F, p.tops.of_rows + normalizers.strides[1], normalizers.strides[0]};
  return p;
}

void logprobs_backward(const View& of_logits, const ScoreGradients& gradients,
                       const ConstView& logits, const IndexView& tokens, std::int64_t first_token,
                       Stream stream, const LogprobOptions& options) {
  const Device device = logits.device;
  run(device,
      score_gradient_problem(device, of_logits, gradients, logits, tokens, first_token, options),
      stream);
}

std::optional<EmbeddingGradientProblem> embedding_gradient_problem(Device device,
                                                                   const View& of_weight,
                                                                   const ConstView& gradient,
                                                                   const IndexView& sorted_tokens,
                                                                   const IndexView& order) {
  const Checks check("embedding_backward", device);
  if (gradient.rank() != 2 || of_weight.rank() != 2) {
    fail(check.op(),
         "gradient has shape {} and of_weight {}; expected [rows, N] and [vocabulary, N]",
         to_string(gradient.shape), to_string(of_weight.shape));
  }
  check.input("gradient", gradient);
  check.floating("gradient", gradient);
  check.output("of_weight", of_weight, {of_weight.shape[0], gradient.shape[1]});
  check.floating("of_weight", of_weight);
  check.contiguous("of_weight", of_weight);
  check.apart(of_weight, "gradient", gradient);
  const std::int64_t rows = gradient.shape[0];
  const EmbeddingGradientProblem p{
      .rows = rows,
      .width = gradient.shape[1],
      .vocabulary = of_weight.shape[0],
      .gradient = along_row(&gradient),
      .row_stride = gradient.strides[0],
      .sorted_tokens = check.indices("sorted_tokens", sorted_tokens, {rows}),
      .order = check.indices("order", order, {rows}),
      .of_weight = {of_weight.data, of_weight.dtype, 1}};
  for (std::int64_t i = 0; device == Device::cpu() && i < rows; ++i) {
    if (p.order.at(i) < 0 || p.order.at(i) >= rows) {
      fail(check.op(), "order[{}] is {}, but gradient has {} rows", i, p.order.at(i), rows);
    }
    if (i > 0 && p.sorted_tokens.at(i) < p.sorted_tokens.at(i - 1)) {
      fail(check.op(), "sorted_tokens falls at {}; expected them in rising order", i);
    }
  }
  if (gradient.count() == 0) return std::nullopt;
  return p;
}

void embedding_backward(const View& of_weight, const ConstView& gradient,
                        const IndexView& sorted_tokens, const IndexView& order, Stream stream) {
  const auto problem =
      embedding_gradient_problem(gradient.device, of_weight, gradient, sorted_tokens, order);
  Backend& backend = backend_for(gradient.device);
  backend.clear(of_weight.data, of_weight.bytes(), stream);
  if (problem) backend.embedding_gradient(*problem, stream);
}

}  // namespace samebits
