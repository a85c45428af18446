#include "samebits/matmul.h"

#include <fmt/ranges.h>

#include <bit>
#include <vector>

#include "core/fail.h"
#include "ops/backends.h"
#include "ops/checks.h"
#include "ops/problems.h"

namespace samebits {
namespace {

// The few counts nearest to `shards` that `fits` accepts, as "use 4, 8 or 16".
template <class Fits>
std::string suggest_shards(std::int64_t shards, Fits fits) {
  std::vector<std::int64_t> counts;
  for (std::int64_t count = 1; count <= kMaxShards; ++count) {
    if (!fits(count)) continue;
    if (counts.size() == 3) {
      if (counts.back() > shards) break;
      counts.erase(counts.begin());
    }
    counts.push_back(count);
  }
  if (counts.empty()) return "no number of shards fits both K and this world";
  const std::int64_t last = counts.back();
  counts.pop_back();
  return counts.empty() ? fmt::format("use {}", last)
                        : fmt::format("use {} or {}", fmt::join(counts, ", "), last);
}

bool keeps_order(std::int64_t shards, int world_size) {
  return world_size == 1 || (shards % world_size == 0 &&
                             std::has_single_bit(static_cast<std::uint64_t>(shards / world_size)));
}

void check_shards(std::string_view op, std::int64_t k, std::int64_t shards, int world_size = 1) {
  if (shards < 1 || shards > kMaxShards) fail(op, "shards={}; use 1 to {}", shards, kMaxShards);
  const auto fits = [&](std::int64_t count) {
    return k % count == 0 && keeps_order(count, world_size);
  };
  if (fits(shards)) return;
  const std::string way_out = suggest_shards(shards, fits);
  if (k % shards != 0) fail(op, "shards={} does not divide K={}; {}", shards, k, way_out);
  if (shards % world_size != 0) {
    fail(op, "shards={} cannot be dealt evenly to {} ranks; {}", shards, world_size, way_out);
  }
  fail(op, "shards={} over {} ranks leaves {} on each, which changes the order of the sum; {}",
       shards, world_size, shards / world_size, way_out);
}

// The batch holds the rows of x as its innermost dimension, merged with as many of the dimensions
// before it as share the weight. Takes that dimension back out as M.
void take_rows_from_batch(GemmProblem& problem) {
  auto& batch = problem.batch;
  problem.m = 1;
  if (batch.rank == 0 || batch.strides[batch.rank - 1].of[GemmProblem::kW] != 0) return;
  --batch.rank;
  problem.m = batch.sizes[batch.rank];
  batch.count /= problem.m;
  const auto& strides = batch.strides[batch.rank].of;
  problem.x.row_stride = strides[GemmProblem::kX];
  problem.out.row_stride = strides[GemmProblem::kOut];
  problem.addend.row_stride = strides[GemmProblem::kAddend];
}

}  // namespace

std::optional<GemmProblem> linear_problem(Device device, const View& out, const ConstView& x,
                                          const ConstView& weight, const LinearOptions& options) {
  const Checks check("linear", device);
  check.input("x", x);
  check.input("weight", weight);
  check.has_dimensions("x", x);
  if (x.dtype != DType::kBFloat16 && x.dtype != DType::kFloat16) {
    fail(check.op(), "x is {}; expected bf16 or fp16", to_string(x.dtype));
  }
  check.dtype("weight", weight, x.dtype);
  if (weight.rank() != 2 || weight.shape[1] != x.shape[-1]) {
    fail(check.op(), "x has shape {} and weight has shape {}; expected [..., K] and [N, K]",
         to_string(x.shape), to_string(weight.shape));
  }
  GemmProblem problem;
  problem.n = weight.shape[0];
  problem.k = weight.shape[1];
  problem.shards = options.shards;
  check_shards(check.op(), problem.k, problem.shards);

  Dims shape = x.shape;
  shape[-1] = problem.n;
  check.output("out", out, shape);
  check.floating("out", out);
  check.apart(out, "x", x);
  check.apart(out, "weight", weight);
  if (const auto& bias = options.bias) {
    check.input("bias", *bias);
    check.floating("bias", *bias);
    check.shape("bias", *bias, {problem.n});
    check.apart(out, "bias", *bias);
    problem.addend = {bias->data, bias->dtype, 0, bias->strides[0]};
  }
  if (out.count() == 0) return std::nullopt;

  problem.x = {x.data, x.dtype, 0, x.strides[-1]};
  problem.w = {weight.data, weight.dtype, weight.strides[0], weight.strides[1]};
  problem.out = {out.data, out.dtype, 0, out.strides[-1]};
  for (int dim = 0; dim < x.rank() - 1; ++dim) {
    problem.batch.append(x.shape[dim], {x.strides[dim], 0, out.strides[dim], 0});
  }
  take_rows_from_batch(problem);
  return problem;
}

void linear(const View& out, const ConstView& x, const ConstView& weight, Stream stream,
            const LinearOptions& options) {
  if (const auto problem = linear_problem(x.device, out, x, weight, options)) {
    backend_for(x.device).gemm(*problem, stream);
  }
}

std::int64_t shards_per_rank(std::int64_t k, std::int64_t shards, int world_size) {
  if (world_size < 1) fail("linear", "world_size={}; it must be at least 1", world_size);
  check_shards("linear", k, shards, world_size);
  return shards / world_size;
}

}  // namespace samebits
