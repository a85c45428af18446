#include "samebits/matmul.h"

#include "core/fail.h"
#include "core/float_environment.h"
#include "ops/backends.h"
#include "ops/checks.h"
#include "ops/problems.h"
#include "ops/product.h"
#include "ops/shards.h"

namespace samebits {
namespace {

// Dimensions are counted from the end, as broadcasting lines them up. One that is absent has
// size 1.
std::int64_t size_from_end(const Dims& shape, int dim) {
  return -dim <= shape.size() ? shape[dim] : 1;
}

std::int64_t stride_from_end(const ConstView& view, int dim) {
  return size_from_end(view.shape, dim) == 1 ? 0 : view.strides[dim];
}

void set_rows(GemmProblem& problem, std::int64_t rows,
              const IndexSpace<GemmProblem::kOperands>::Offsets& strides) {
  problem.m = rows;
  problem.x.row_stride = strides.of[GemmProblem::kX];
  problem.out.row_stride = strides.of[GemmProblem::kOut];
  problem.addend.row_stride = strides.of[GemmProblem::kAddend];
  problem.x_scales.row_stride = strides.of[GemmProblem::kXScales];
}

// The batch holds the rows of x as its innermost dimension, merged with as many of the dimensions
// before it as share the weight. Takes that dimension back out as M.
void take_rows_from_batch(GemmProblem& problem) {
  auto& batch = problem.batch;
  problem.m = 1;
  if (batch.rank == 0 || batch.strides[batch.rank - 1].of[GemmProblem::kW] != 0) return;
  --batch.rank;
  set_rows(problem, batch.sizes[batch.rank], batch.strides[batch.rank]);
  batch.count /= problem.m;
}

void check_factors(const Checks& check, std::string_view a_name, const ConstView& a,
                   std::string_view b_name, const ConstView& b) {
  check.input(a_name, a);
  check.input(b_name, b);
  check.has_dimensions(a_name, a);
  check.floating(a_name, a);
  check.dtype(b_name, b, a.dtype);
}

}  // namespace

Scales scales_of(const ConstQuantizedView& view) {
  return {view.scale.data, stride_from_end(view.scale, -2), stride_from_end(view.scale, -1),
          view.scheme == Scheme::kBlock ? kBandShift : 0};
}

std::optional<GemmProblem> product(const View& out, const ConstView& a, const ConstView& b,
                                   const MatmulOptions& options,
                                   const ConstQuantizedView* quantized) {
  if (out.count() == 0) return std::nullopt;

  GemmProblem problem;
  problem.k = a.shape[-1];
  problem.shards = options.shards;
  problem.alpha = to_fp32(options.alpha);
  static const ConstView kNothing;
  const ConstView& c = options.addend && options.beta != 0 ? *options.addend : kNothing;
  if (c.data != nullptr) problem.beta = to_fp32(options.beta);
  const ConstView& scale = quantized != nullptr ? quantized->scale : kNothing;
  if (quantized != nullptr) problem.x_scales = scales_of(*quantized);

  // A vector on the right leaves the output without N, and one on the left without M.
  const bool has_m = a.rank() > 1;
  const bool has_n = b.rank() > 1;
  const int m_dim = has_n ? -2 : -1;
  const int batch_end = has_m ? m_dim : m_dim + 1;
  problem.n = has_n ? b.shape[-1] : 1;
  problem.x = {a.data, a.dtype, 0, a.strides[-1]};
  problem.w = {b.data, b.dtype, has_n ? b.strides[-1] : 0, b.strides[has_n ? -2 : -1]};
  problem.out = {out.data, out.dtype, 0, has_n ? out.strides[-1] : 0};
  problem.addend = {c.data, c.dtype, 0, has_n ? stride_from_end(c, -1) : 0};
  for (int dim = -out.rank(); dim < batch_end; ++dim) {
    const int of_operands = dim - batch_end - 2;
    problem.batch.append(
        out.shape[dim],
        {stride_from_end(a, of_operands), stride_from_end(b, of_operands), out.strides[dim],
         stride_from_end(c, dim), stride_from_end(scale, of_operands)});
  }
  if (has_m) {
    const IndexSpace<GemmProblem::kOperands>::Offsets strides{{a.strides[-2], 0, out.strides[m_dim],
                                                               stride_from_end(c, m_dim),
                                                               stride_from_end(scale, -2)}};
    if (problem.x_scales.row_shift != 0) {  // bands start anew in each item, so items cannot merge
      set_rows(problem, a.shape[-2], strides);
      return problem;
    }
    problem.batch.append(a.shape[-2], strides);
  }
  take_rows_from_batch(problem);
  return problem;
}

Dims matmul_shape(const Dims& a, const Dims& b) {
  const auto refuse = [&](std::string_view reason) {
    fail("matmul", "a has shape {} and b has shape {}; {}", to_string(a), to_string(b), reason);
  };
  if (a.size() == 0 || b.size() == 0) refuse("each needs at least one dimension");
  if (a[-1] != b[b.size() > 1 ? -2 : -1]) refuse("expected [..., M, K] and [..., K, N]");
  Dims shape;
  for (int dim = -std::max(a.size(), b.size()); dim < -2; ++dim) {
    const std::int64_t of_a = size_from_end(a, dim);
    const std::int64_t of_b = size_from_end(b, dim);
    if (of_a != of_b && of_a != 1 && of_b != 1) refuse("their batches do not broadcast");
    shape.push_back(of_a == 1 ? of_b : of_a);
  }
  if (a.size() > 1) shape.push_back(a[-2]);
  if (b.size() > 1) shape.push_back(b[-1]);
  return shape;
}

std::optional<GemmProblem> matmul_problem(Device device, const View& out, const ConstView& a,
                                          const ConstView& b, const MatmulOptions& options) {
  const Checks check("matmul", device);
  check_factors(check, "a", a, "b", b);
  check.output("out", out, matmul_shape(a.shape, b.shape));
  check.apart(out, "a", a);
  check.apart(out, "b", b);
  if (const auto& addend = options.addend) {
    check.input("addend", *addend);
    check.floating("addend", *addend);
    check.apart(out, "addend", *addend);
    for (int dim = -addend->rank(); dim < 0; ++dim) {
      if (-dim > out.rank() || (addend->shape[dim] != 1 && addend->shape[dim] != out.shape[dim])) {
        fail(check.op(), "addend has shape {}, which does not broadcast to {}",
             to_string(addend->shape), to_string(out.shape));
      }
    }
  }
  check.floating("out", out);
  check_shards(check.op(), a.shape[-1], options.shards);
  return product(out, a, b, options);
}

void check_linear(const Checks& check, const View& out, const ConstView& x, const ConstView& weight,
                  const LinearOptions& options, int owners) {
  if (weight.rank() != 2 || weight.shape[1] != x.shape[-1]) {
    fail(check.op(), "x has shape {} and weight has shape {}; expected [..., K] and [N, K]",
         to_string(x.shape), to_string(weight.shape));
  }
  Dims shape = x.shape;
  shape[-1] = weight.shape[0];
  shape[0] = rows_per_rank(shape[0], owners);
  check.output("out", out, shape);
  check.apart(out, "x", x);
  check.apart(out, "weight", weight);
  if (const auto& bias = options.bias) {
    check.input("bias", *bias);
    check.floating("bias", *bias);
    check.shape("bias", *bias, {weight.shape[0]});
    check.apart(out, "bias", *bias);
  }
  check.floating("out", out);
  check_shards(check.op(), x.shape[-1], options.shards);
}

std::optional<GemmProblem> linear_problem(Device device, const View& out, const ConstView& x,
                                          const ConstView& weight, const LinearOptions& options) {
  const Checks check("linear", device);
  check_factors(check, "x", x, "weight", weight);
  check_linear(check, out, x, weight, options);
  return product(out, x, weight.transpose(0, 1),
                 {.addend = options.bias, .shards = options.shards});
}

void matmul(const View& out, const ConstView& a, const ConstView& b, Stream stream,
            const MatmulOptions& options) {
  if (const auto problem = matmul_problem(a.device, out, a, b, options)) {
    backend_for(a.device).gemm(*problem, stream);
  }
}

void linear(const View& out, const ConstView& x, const ConstView& weight, Stream stream,
            const LinearOptions& options) {
  if (const auto problem = linear_problem(x.device, out, x, weight, options)) {
    backend_for(x.device).gemm(*problem, stream);
  }
}

}  // namespace samebits
