// `linear` of operands that may be quantized. An x that the product cannot take as it is goes
// through the workspace first.
#include "core/fail.h"
#include "core/integer.h"
#include "ops/backends.h"
#include "ops/problems.h"
#include "ops/product.h"
#include "ops/shards.h"

namespace samebits {
namespace {

constexpr std::string_view kOp = "linear";

// As it enters the product with a quantized weight.
Scheme scheme_of(const Operand& x, const ConstQuantizedView& weight) {
  if (quantized(x) != nullptr) return quantized(x)->scheme;
  return weight.scheme == Scheme::kMxfp8 ? Scheme::kMxfp8 : Scheme::kGroup;
}

View take_widened(Workspace& workspace, const Dims& shape) {
  return workspace.take_aligned_rows(shape, DType::kBFloat16);
}

std::optional<GemmProblem> scaled_product(Format format, const View& out, const ConstView& x,
                                          const ConstQuantizedView* quantized,
                                          const ConstQuantizedView& weight,
                                          const LinearOptions& options) {
  auto problem = product(out, x, weight.data.transpose(0, 1),
                         {.addend = options.bias, .shards = options.shards}, quantized);
  if (problem) {
    problem->format = format;
    problem->w_scales = scales_of(weight);
    problem->scales_each_chain =
        quantized != nullptr && (has_groups(quantized->scheme) || has_groups(weight.scheme));
  }
  return problem;
}

}  // namespace

QuantizedView take_groups(Workspace& workspace, const Dims& shape) {
  return {workspace.take_aligned_rows(shape, DType::kFloat8E4M3),
          workspace.take_aligned_rows(scale_shape(shape, Scheme::kGroup), DType::kFloat32),
          Scheme::kGroup};
}

const ConstView& data_of(const Operand& operand) {
  return quantized(operand) != nullptr ? quantized(operand)->data : std::get<ConstView>(operand);
}

std::vector<ConstView> tensors_of(const View& out, const Operand& x, const Operand& weight,
                                  const LinearOptions& options) {
  std::vector<ConstView> tensors = {out, data_of(x), data_of(weight)};
  for (const ConstQuantizedView* operand : {quantized(x), quantized(weight)}) {
    if (operand != nullptr) tensors.push_back(operand->scale);
  }
  if (options.bias) tensors.push_back(*options.bias);
  return tensors;
}

std::int64_t shard_multiple(const Operand& x, const Operand& weight) {
  const ConstQuantizedView* w = quantized(weight);
  const bool has_fp8_groups = w != nullptr && w->scheme != Scheme::kMxfp8 &&
                              (has_groups(scheme_of(x, *w)) || has_groups(w->scheme));
  return has_fp8_groups ? kGroupColumns : 1;
}

void check_operands(const Checks& check, const View& out, const Operand& x, const Operand& weight,
                    const LinearOptions& options, int owners) {
  const ConstQuantizedView* w = quantized(weight);
  if (quantized(x) != nullptr) {
    if (w == nullptr) fail(check.op(), "x is quantized and weight is not");
    check.quantized("x's ", *quantized(x));
  } else {
    check.input("x", data_of(x));
    check.has_dimensions("x", data_of(x));
    check.floating("x", data_of(x));
  }
  if (w == nullptr) {
    check.input("weight", data_of(weight));
    check.dtype("weight", data_of(weight), data_of(x).dtype);
    return check_linear(check, out, data_of(x), data_of(weight), options, owners);
  }
  check.quantized("weight's ", *w);
  if ((scheme_of(x, *w) == Scheme::kMxfp8) != (w->scheme == Scheme::kMxfp8)) {
    fail(check.op(), "x is \"{}\" and weight is \"{}\"; expected both to be \"mxfp8\", or neither",
         to_string(scheme_of(x, *w)), to_string(w->scheme));
  }
  check_linear(check, out, data_of(x), w->data, options, owners);
  check.apart(out, "weight's scale", w->scale);
  if (quantized(x) != nullptr) check.apart(out, "x's scale", quantized(x)->scale);
  check_shards(check.op(), w->data.shape[-1], options.shards, 1, shard_multiple(x, weight));
}

LinearProblem linear_problem(const View& out, const Operand& x, const Operand& weight,
                             const LinearOptions& options, Workspace& workspace) {
  const ConstView& data = data_of(x);
  const ConstQuantizedView* w = quantized(weight);
  LinearProblem problem;
  if (w == nullptr) {
    problem.gemm = product(out, data, data_of(weight).transpose(0, 1),
                           {.addend = options.bias, .shards = options.shards});
  } else if (w->scheme == Scheme::kMxfp8) {
    const View wide = take_widened(workspace, data.shape);
    problem.gemm = scaled_product(Format::kMxfp8, out, wide, nullptr, *w, options);
    if (wide.data == nullptr) return problem;
    problem.prepare = quantized(x) != nullptr ? dequantize_problem(data.device, wide, *quantized(x))
                                              : round_to_mxfp8_problem(wide, data);
  } else if (quantized(x) != nullptr) {
    problem.gemm = fp8_problem(out, *quantized(x), *w, options);
  } else {
    const QuantizedView groups = take_groups(workspace, data.shape);
    problem.gemm = fp8_problem(out, groups, *w, options);
    if (groups.data.data != nullptr) problem.prepare = quantize_problem(data.device, groups, data);
  }
  return problem;
}

std::optional<GemmProblem> fp8_problem(const View& out, const ConstQuantizedView& x,
                                       const ConstQuantizedView& weight,
                                       const LinearOptions& options) {
  return scaled_product(Format::kFp8, out, x.data, &x, weight, options);
}

std::int64_t linear_workspace_bytes(const ConstView& x, const ConstQuantizedView& weight) {
  Checks(kOp, x.device).has_dimensions("x", x);
  Workspace workspace(x.device);
  if (weight.scheme == Scheme::kMxfp8) {
    take_widened(workspace, x.shape);
  } else {
    take_groups(workspace, x.shape);
  }
  return workspace.used();
}

std::int64_t linear_workspace_bytes(const ConstQuantizedView& x, const ConstQuantizedView& weight) {
  return weight.scheme == Scheme::kMxfp8 ? linear_workspace_bytes(x.data, weight) : 0;
}

std::int64_t workspace_bytes_of(const Operand& x, const Operand& weight) {
  if (quantized(weight) == nullptr) return 0;
  return std::visit(
      [&](const auto& view) { return linear_workspace_bytes(view, *quantized(weight)); }, x);
}

void run_linear(const View& out, const Operand& x, const Operand& weight, Stream stream,
                const LinearOptions& options) {
  const Checks check(kOp, data_of(x).device);
  check_operands(check, out, x, weight, options);
  const std::int64_t bytes = workspace_bytes_of(x, weight);
  Workspace workspace = bytes == 0 ? Workspace(check.device())
                                   : Workspace::checked(check, options.workspace, bytes,
                                                        tensors_of(out, x, weight, options));
  const auto [prepare, gemm] = linear_problem(out, x, weight, options, workspace);
  if (gemm && prepare) {
    backend_for(check.device()).gemm(*prepare, *gemm, stream);
  } else if (gemm) {
    backend_for(check.device()).gemm(*gemm, stream);
  }
}

void linear(const View& out, const ConstQuantizedView& x, const ConstQuantizedView& weight,
            Stream stream, const LinearOptions& options) {
  run_linear(out, x, weight, stream, options);
}

void linear(const View& out, const ConstView& x, const ConstQuantizedView& weight, Stream stream,
            const LinearOptions& options) {
  run_linear(out, x, weight, stream, options);
}

}  // namespace samebits
