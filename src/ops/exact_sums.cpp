#include "samebits/exact_sums.h"

#include "core/fail.h"
#include "ops/backends.h"
#include "ops/expert_checks.h"
#include "ops/sum_checks.h"

namespace samebits {
namespace {

// The sums' memory, for the checks of an overlap.
ConstView memory_of(const ExactSums& sums) {
  return {sums.data, DType::kFloat32, sums.device, {element_count(sums.shape), 2}};
}

FixedSums checked_sums(const Checks& check, const ExactSums& sums, const Dims& shape) {
  check.input("sums", memory_of(sums));
  if (sums.shape != shape) {
    fail(check.op(), "sums has shape {}; expected {}", to_string(sums.shape), to_string(shape));
  }
  if (sums.overflow == nullptr) fail(check.op(), "the sums have no place for their overflow");
  if (sums.unit_exponent < kLeastUnitExponent || sums.unit_exponent > 0) {
    fail(check.op(), "unit_exponent={}; expected {} to 0", sums.unit_exponent, kLeastUnitExponent);
  }
  return {reinterpret_cast<arith::Fixed*>(sums.data), sums.overflow, sums.unit_exponent};
}

}  // namespace

void add_products(const ExactSums& sums, const ConstView& gradient, const ConstView& x,
                  const IndexView& starts, const IndexView& ends, Stream stream) {
  const Checks check("add_products", x.device);
  check_matrix(check, "x", x, "[rows, K]");
  check_matrix(check, "gradient", gradient, "[rows, N]");
  check.shape("gradient", gradient, {x.shape[0], gradient.shape[1]});
  check.dtype("gradient", gradient, x.dtype);
  if (x.dtype == DType::kFloat32) fail(check.op(), "x is fp32; expected bf16 or fp16");
  check_rank(check, "starts", starts.shape, 2, "[groups, sequences]");
  const std::int64_t groups = starts.shape[0];
  if (groups > kMaxExperts || std::max(x.shape[0], starts.shape[1]) > kMostExpertRows) {
    fail(check.op(), "there are {} groups, {} sequences and {} rows; the most is {}, {} and {}",
         groups, starts.shape[1], x.shape[0], kMaxExperts, kMostExpertRows, kMostExpertRows);
  }
  ProductTerms p;
  p.spans = {check.indices("starts", starts, starts.shape),
             check.indices("ends", ends, starts.shape), static_cast<int>(starts.shape[1]),
             static_cast<int>(x.shape[0])};
  p.sums = checked_sums(check, sums, {groups, gradient.shape[1], x.shape[1]});
  check.apart(memory_of(sums), "gradient", gradient);
  check.apart(memory_of(sums), "x", x);
  p.product = weight_gradient_problem(gradient, x, {{}, static_cast<int>(groups), p.spans.rows});
  p.product.whole.out = {nullptr, DType::kFloat32, x.shape[1], 1};
  p.product.out_stride = gradient.shape[1] * x.shape[1];
  if (element_count(sums.shape) == 0 || p.spans.count == 0 || p.spans.rows == 0) return;
  backend_for(check.device()).training_step(p, stream);
}

RowTerms checked_row_terms(const Checks& check, const ExactSums& sums, const ConstView& terms,
                           const RowTermOptions& options) {
  check_matrix(check, "terms", terms, "[rows, N]");
  check_rank(check, "sums", sums.shape, 2, "[targets, N]");
  RowTerms p;
  p.terms = matrix_of(terms);
  p.rows = terms.shape[0];
  p.width = terms.shape[1];
  p.target_count = sums.shape[0];
  p.sums = checked_sums(check, sums, {p.target_count, p.width});
  check.apart(memory_of(sums), "terms", terms);
  if (const auto& factors = options.factors) {
    check.input("factors", *factors);
    check.shape("factors", *factors, terms.shape);
    check.dtype("factors", *factors, terms.dtype);
    check.apart(memory_of(sums), "factors", *factors);
    p.factors = matrix_of(*factors);
  }
  if (options.targets) p.targets = check.indices("targets", *options.targets, {p.rows});
  return p;
}

void add_rows(const ExactSums& sums, const ConstView& terms, Stream stream,
              const RowTermOptions& options) {
  const RowTerms p = checked_row_terms({"add_rows", terms.device}, sums, terms, options);
  if (terms.count() > 0) backend_for(terms.device).training_step(p, stream);
}

void read_sums(const View& out, const ExactSums& sums, Stream stream) {
  const Checks check("read_sums", sums.device);
  const SumReading p{checked_sums(check, sums, sums.shape), out.data, out.dtype, out.count()};
  check.output("out", out, sums.shape);
  check.floating("out", out);
  check.contiguous("out", out);
  check.apart(out, "the sums", memory_of(sums));
  if (p.count > 0) backend_for(check.device()).training_step(p, stream);
}

void add_squares(std::span<std::int64_t> limbs, const ConstView& x, const ConstView& largest,
                 Stream stream) {
  const Checks check("add_squares", x.device);
  check.input("x", x);
  check.floating("x", x);
  check.contiguous("x", x);
  const SquareTerms p{
      x.data, x.dtype, x.count(), check.numbers("largest", largest, 1).of_rows,
      reinterpret_cast<arith::Fixed*>(check.results("limbs", limbs, kSquareLimbs, "limbs"))};
  if (p.count > 0) backend_for(check.device()).training_step(p, stream);
}

void row_checksums(std::span<std::int64_t> out, const ConstView& x, const IndexView& factors,
                   Stream stream) {
  const Checks check("row_checksums", x.device);
  check_matrix(check, "x", x, "[rows, N]");
  const Dims words{x.dtype == DType::kBFloat16 ? 1 : 2, ceil_div(x.shape[1], 2)};
  const RowChecksums p{
      matrix_of(x), check.indices("factors", factors, words), x.shape[0], x.shape[1],
      reinterpret_cast<arith::Fixed*>(check.results("out", out, x.shape[0], "rows"))};
  if (p.rows > 0) backend_for(check.device()).training_step(p, stream);
}

}  // namespace samebits
