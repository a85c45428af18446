#include <cmath>

#include "core/fail.h"
#include "core/float_environment.h"
#include "ops/backends.h"
#include "ops/checks.h"
#include "ops/problems.h"
#include "samebits/softmax.h"

namespace samebits {
namespace {

using Producer = RowProblem::Producer;

// What an operation has of these. Their leading dimensions are x's.
struct Operands {
  const ConstView* residual = nullptr;
  const View* out = nullptr;
  const View* total = nullptr;
  const View* per_row = nullptr;
};

RowProblem rows_of(const ConstView& x, const Operands& others) {
  const auto along_row = []<class Void>(const BasicView<Void>* view) {
    return view ? RowOperand<Void>{view->data, view->dtype, view->strides[-1]} : RowOperand<Void>{};
  };
  RowProblem problem;
  problem.width = x.shape[-1];
  problem.x = along_row(&x);
  problem.residual = along_row(others.residual);
  problem.out = along_row(others.out);
  problem.total = along_row(others.total);
  if (others.per_row != nullptr) problem.per_row = {others.per_row->data, others.per_row->dtype};
  for (int dim = 0; dim < x.rank() - 1; ++dim) {
    const auto stride = [&](const auto* view) { return view ? view->strides[dim] : 0; };
    problem.rows.append(x.shape[dim], {x.strides[dim], stride(others.residual), stride(others.out),
                                       stride(others.total), stride(others.per_row)});
  }
  return problem;
}

void check_rows(const Checks& check, const ConstView& x) {
  check.input("x", x);
  check.has_dimensions("x", x);
  check.floating("x", x);
}

// A row operation may write each value where it read it.
void check_same_or_apart(const Checks& check, const View& out, std::string_view name,
                         const ConstView& in) {
  if (out.data != in.data || out.strides != in.strides || out.dtype != in.dtype) {
    check.apart(out, name, in);
  }
}

std::optional<RowProblem> norm_problem(const Checks& check, const ConstView& x,
                                       const Operands& others, const NormOptions& options) {
  check_rows(check, x);
  if (others.residual != nullptr) {
    check.input("residual", *others.residual);
    check.shape("residual", *others.residual, x.shape);
    check.dtype("residual", *others.residual, x.dtype);
  }
  if (options.weight) {
    check.input("weight", *options.weight);
    check.floating("weight", *options.weight);
    check.shape("weight", *options.weight, {x.shape[-1]});
  }
  for (const auto& [name, view] : {std::pair{"out", others.out}, {"total", others.total}}) {
    if (view == nullptr) continue;
    check.output(name, *view, x.shape);
    check.dtype(name, *view, x.dtype);
    check_same_or_apart(check, *view, "x", x);
    if (others.residual != nullptr) check_same_or_apart(check, *view, "residual", *others.residual);
    if (options.weight) check.apart(*view, "weight", *options.weight);
  }
  if (others.total != nullptr) check.apart(*others.out, "total", *others.total);

  RowProblem problem = rows_of(x, others);
  problem.producer = others.residual != nullptr ? Producer::kAddRmsNorm : Producer::kRmsNorm;
  problem.eps = to_fp32(options.eps);
  if (!std::isfinite(problem.eps) || options.eps < 0) {
    fail(check.op(), "eps={}; it must be at least 0, and finite in fp32", options.eps);
  }
  if (const auto& weight = options.weight) {
    problem.weight = {weight->data, weight->dtype, weight->strides[0]};
  }
  if (x.count() == 0) return std::nullopt;
  return problem;
}

std::optional<RowProblem> exponential_problem(const Checks& check, Producer producer,
                                              const View& out, const ConstView& x) {
  check_rows(check, x);
  check.output("out", out, x.shape);
  if (out.dtype != DType::kFloat32) check.dtype("out", out, x.dtype);
  check_same_or_apart(check, out, "x", x);
  if (x.count() == 0) return std::nullopt;
  RowProblem problem = rows_of(x, {.out = &out});
  problem.producer = producer;
  return problem;
}

std::optional<RowProblem> reduction_problem(const Checks& check, const View& out,
                                            const ConstView& x, std::optional<std::int64_t> count) {
  check_rows(check, x);
  check.output("out", out, Dims(std::span(x.shape.begin(), x.shape.end() - 1)));
  check.floating("out", out);
  check.apart(out, "x", x);
  if (count.value_or(0) < 0) fail(check.op(), "count={}; it must be at least 0", *count);
  if (out.count() == 0) return std::nullopt;
  RowProblem problem = rows_of(x, {.per_row = &out});
  problem.sink = RowProblem::Sink::kMean;
  problem.count = count.value_or(problem.width);
  return problem;
}

void run(Device device, const std::optional<RowProblem>& problem, Stream stream) {
  if (problem) backend_for(device).rows(*problem, stream);
}

}  // namespace

std::optional<RowProblem> rms_norm_problem(Device device, const View& out, const ConstView& x,
                                           const NormOptions& options) {
  return norm_problem({"rms_norm", device}, x, {.out = &out}, options);
}

std::optional<RowProblem> add_rms_norm_problem(Device device, const View& out, const View& total,
                                               const ConstView& x, const ConstView& residual,
                                               const NormOptions& options) {
  return norm_problem({"add_rms_norm", device}, x, {&residual, &out, &total}, options);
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
  check.output("data", out.data, x.shape);
  check.dtype("data", out.data, DType::kFloat8E4M3);
  Dims scale_shape = x.shape;
  scale_shape[-1] = 1;
  check.output("scale", out.scale, scale_shape);
  check.dtype("scale", out.scale, DType::kFloat32);
  check.apart(out.data, "x", x);
  check.apart(out.scale, "x", x);
  check.apart(out.data, "scale", out.scale);
  if (out.scale.count() == 0) return std::nullopt;
  RowProblem problem = rows_of(x, {.out = &out.data, .per_row = &out.scale});
  problem.sink = RowProblem::Sink::kQuantizeToken;
  return problem;
}

void rms_norm(const View& out, const ConstView& x, Stream stream, const NormOptions& options) {
  run(x.device, rms_norm_problem(x.device, out, x, options), stream);
}

void add_rms_norm(const View& out, const View& total, const ConstView& x, const ConstView& residual,
                  Stream stream, const NormOptions& options) {
  run(x.device, add_rms_norm_problem(x.device, out, total, x, residual, options), stream);
}

void softmax(const View& out, const ConstView& x, Stream stream) {
  run(x.device, softmax_problem(x.device, out, x), stream);
}

void log_softmax(const View& out, const ConstView& x, Stream stream) {
  run(x.device, log_softmax_problem(x.device, out, x), stream);
}

void sum(const View& out, const ConstView& x, Stream stream) {
  run(x.device, sum_problem(x.device, out, x), stream);
}

void mean(const View& out, const ConstView& x, Stream stream, const MeanOptions& options) {
  run(x.device, mean_problem(x.device, out, x, options), stream);
}

void quantize(const QuantizedView& out, const ConstView& x, Stream stream) {
  run(x.device, quantize_problem(x.device, out, x), stream);
}

}  // namespace samebits
