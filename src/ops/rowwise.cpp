#include <cmath>

#include "core/fail.h"
#include "ops/backends.h"
#include "ops/checks.h"
#include "ops/problems.h"

namespace samebits {
namespace {

void check_rows(const Checks& check, const ConstView& x) {
  check.input("x", x);
  check.has_dimensions("x", x);
  check.floating("x", x);
}

// The rows of x and out along their last dimension, and a scale for each if there is one.
RowProblem rows_of(const ConstView& x, const View& out, const View* scale = nullptr) {
  RowProblem problem;
  problem.width = x.shape[-1];
  problem.x = {x.data, x.dtype, x.strides[-1]};
  problem.out = {out.data, out.dtype, out.strides[-1]};
  if (scale != nullptr) problem.scale = static_cast<float*>(scale->data);
  for (int dim = 0; dim < x.rank() - 1; ++dim) {
    problem.rows.append(x.shape[dim], {x.strides[dim], out.strides[dim],
                                       scale != nullptr ? scale->strides[dim] : 0});
  }
  return problem;
}

}  // namespace

std::optional<RowProblem> rms_norm_problem(Device device, const View& out, const ConstView& x,
                                           const NormOptions& options) {
  const Checks check("rms_norm", device);
  check_rows(check, x);
  check.output("out", out, x.shape);
  check.dtype("out", out, x.dtype);
  if (out.data != x.data || out.strides != x.strides) check.apart(out, "x", x);
  if (!std::isfinite(options.eps) || options.eps < 0) {
    fail(check.op(), "eps={}; it must be finite and at least 0", options.eps);
  }
  RowProblem problem = rows_of(x, out);
  problem.producer = RowProblem::Producer::kRmsNorm;
  problem.eps = options.eps;
  if (const auto& weight = options.weight) {
    check.input("weight", *weight);
    check.floating("weight", *weight);
    check.shape("weight", *weight, {problem.width});
    check.apart(out, "weight", *weight);
    problem.weight = {weight->data, weight->dtype, weight->strides[0]};
  }
  if (out.count() == 0) return std::nullopt;
  return problem;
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
  RowProblem problem = rows_of(x, out.data, &out.scale);
  problem.sink = RowProblem::Sink::kQuantizeToken;
  return problem;
}

void rms_norm(const View& out, const ConstView& x, Stream stream, const NormOptions& options) {
  if (const auto problem = rms_norm_problem(x.device, out, x, options)) {
    backend_for(x.device).rows(*problem, stream);
  }
}

void quantize(const QuantizedView& out, const ConstView& x, Stream stream) {
  if (const auto problem = quantize_problem(x.device, out, x)) {
    backend_for(x.device).rows(*problem, stream);
  }
}

}  // namespace samebits
