// `linear` with a quantized weight. An x that the product cannot take as it is goes through the
// workspace first.
#include "core/fail.h"
#include "core/integer.h"
#include "ops/backends.h"
#include "ops/problems.h"
#include "ops/product.h"
#include "ops/shards.h"
#include "ops/workspace.h"

namespace samebits {
namespace {

constexpr std::string_view kOp = "linear";

View take_widened(Workspace& workspace, const Dims& shape) {
  return workspace.take_aligned_rows(shape, DType::kBFloat16);
}

QuantizedView take_groups(Workspace& workspace, const Dims& shape) {
  return {workspace.take_aligned_rows(shape, DType::kFloat8E4M3),
          workspace.take_aligned_rows(scale_shape(shape, Scheme::kGroup), DType::kFloat32),
          Scheme::kGroup};
}

void check_product(const Checks& check, const View& out, const ConstView& x, Scheme x_scheme,
                   const ConstQuantizedView& weight, const LinearOptions& options) {
  check.quantized("weight's ", weight);
  if ((x_scheme == Scheme::kMxfp8) != (weight.scheme == Scheme::kMxfp8)) {
    fail(kOp, "x is \"{}\" and weight is \"{}\"; expected both to be \"mxfp8\", or neither",
         to_string(x_scheme), to_string(weight.scheme));
  }
  check_linear(check, out, x, weight.data, options);
  check.apart(out, "weight's scale", weight.scale);
  if (x_scheme != Scheme::kMxfp8 && (has_groups(x_scheme) || has_groups(weight.scheme))) {
    check_shards(kOp, x.shape[-1], options.shards, 1, kGroupColumns);
  }
}

// `inputs` are those of the operation that are not in `weight` or `options`.
Workspace checked_workspace(const View& out, std::initializer_list<ConstView> inputs,
                            const ConstQuantizedView& weight, const LinearOptions& options,
                            std::int64_t bytes) {
  std::vector<ConstView> others = inputs;
  others.insert(others.end(), {out, weight.data, weight.scale});
  if (options.bias) others.push_back(*options.bias);
  return Workspace::checked({kOp, out.device}, options.workspace, bytes, others);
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

void run(Device device, const std::optional<RowProblem>& prepare,
         const std::optional<GemmProblem>& problem, Stream stream) {
  if (problem && prepare) {
    backend_for(device).gemm(*prepare, *problem, stream);
  } else if (problem) {
    backend_for(device).gemm(*problem, stream);
  }
}

}  // namespace

void check_quantized_linear(Device device, const View& out, const ConstQuantizedView& x,
                            const ConstQuantizedView& weight, const LinearOptions& options) {
  const Checks check(kOp, device);
  check.quantized("x's ", x);
  check_product(check, out, x.data, x.scheme, weight, options);
  check.apart(out, "x's scale", x.scale);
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

void linear(const View& out, const ConstQuantizedView& x, const ConstQuantizedView& weight,
            Stream stream, const LinearOptions& options) {
  const Device device = x.data.device;
  check_quantized_linear(device, out, x, weight, options);
  if (weight.scheme != Scheme::kMxfp8) {
    return run(device, std::nullopt, fp8_problem(out, x, weight, options), stream);
  }
  Workspace workspace =
      checked_workspace(out, {x.data, x.scale}, weight, options, linear_workspace_bytes(x, weight));
  const View wide = take_widened(workspace, x.data.shape);
  run(device, dequantize_problem(device, wide, x),
      scaled_product(Format::kMxfp8, out, wide, nullptr, weight, options), stream);
}

void linear(const View& out, const ConstView& x, const ConstQuantizedView& weight, Stream stream,
            const LinearOptions& options) {
  const bool is_mxfp8 = weight.scheme == Scheme::kMxfp8;
  const Checks check(kOp, x.device);
  check.input("x", x);
  check.has_dimensions("x", x);
  check.floating("x", x);
  check_product(check, out, x, is_mxfp8 ? Scheme::kMxfp8 : Scheme::kGroup, weight, options);
  Workspace workspace =
      checked_workspace(out, {x}, weight, options, linear_workspace_bytes(x, weight));
  if (is_mxfp8) {
    const View wide = take_widened(workspace, x.shape);
    run(x.device, round_to_mxfp8_problem(wide, x),
        scaled_product(Format::kMxfp8, out, wide, nullptr, weight, options), stream);
  } else {
    const QuantizedView groups = take_groups(workspace, x.shape);
    run(x.device, quantize_problem(x.device, groups, x), fp8_problem(out, groups, weight, options),
        stream);
  }
}

}  // namespace samebits
