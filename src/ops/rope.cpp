#include "samebits/rope.h"

#include <cmath>

#include "core/fail.h"
#include "core/float_environment.h"
#include "ops/backends.h"
#include "ops/checks.h"
#include "ops/problems.h"

namespace samebits {
namespace {

template <class Void>
Heads<Void> heads_of(const BasicView<Void>& view) {
  return {view.data, view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

RopeProblem::Operand input(const Checks& check, std::string_view name, const ConstView& x,
                           const ConstView& q) {
  check.input(name, x);
  if (x.rank() != 4 || x.shape[3] % 2 != 0) {
    fail(check.op(), "{} has shape {}; expected [batch, tokens, heads, dim], with an even dim",
         name, to_string(x.shape));
  }
  check.shape(name, x, {q.shape[0], q.shape[1], x.shape[2], q.shape[3]});
  check.floating(name, x);
  check.dtype(name, x, q.dtype);
  return {.x = heads_of(x), .out = {}, .heads = x.shape[2]};
}

// All but where the results go.
RopeProblem rotation(const Checks& check, const ConstView& q, const ConstView& k,
                     const IndexView& positions, const std::optional<ConstView>& frequencies,
                     double factor) {
  RopeProblem problem;
  problem.q = input(check, "q", q, q);
  problem.k = input(check, "k", k, q);
  problem.q.turns = problem.k.turns = frequencies.has_value();
  problem.dtype = q.dtype;
  problem.batch = q.shape[0];
  problem.tokens = q.shape[1];
  problem.dim = q.shape[3];
  problem.pairs = problem.dim / 2;
  problem.positions = check.indices("positions", positions, {problem.batch, problem.tokens});
  if (frequencies) {
    check.input("frequencies", *frequencies);
    if (frequencies->rank() != 1 || frequencies->shape[0] > problem.pairs) {
      fail(check.op(), "frequencies has shape {}; expected one for each pair that turns, up to {}",
           to_string(frequencies->shape), problem.pairs);
    }
    problem.pairs = frequencies->shape[0];
    check.dtype("frequencies", *frequencies, DType::kFloat32);
    problem.frequencies = static_cast<const float*>(frequencies->data);
    problem.frequency_stride = frequencies->strides[0];
  }
  problem.factor = to_fp32(factor);
  if (!std::isfinite(problem.factor)) {
    fail(check.op(), "factor={}; it must be finite in fp32", factor);
  }
  return problem;
}

Heads<void> output(const Checks& check, std::string_view name, const View& out, const Dims& shape,
                   DType dtype) {
  check.output(name, out, shape);
  check.dtype(name, out, dtype);
  return heads_of(out);
}

void add_norms(RopeProblem& problem, const Checks& check, const RopeAndCacheOptions& options) {
  if (!options.q_weight && !options.k_weight) return;
  const std::int64_t dim = problem.dim;
  if (!options.q_weight || !options.k_weight) {
    fail(check.op(), "only one of q_weight and k_weight is given; expected both or neither");
  }
  constexpr int kMultiple = 2 * RopeProblem::kNormPairs;
  if (dim > RopeProblem::kWidestNorm || dim % kMultiple != 0 ||
      2 * problem.pairs % kMultiple != 0) {
    fail(check.op(),
         "dim is {}, of which {} turn; with norms both must be multiples of {}, up to {}", dim,
         2 * problem.pairs, kMultiple, RopeProblem::kWidestNorm);
  }
  const auto add = [&](RopeProblem::Operand& of, std::string_view name, const ConstView& weight) {
    check.input(name, weight);
    check.shape(name, weight, {dim});
    check.dtype(name, weight, problem.dtype);
    of.weight = weight.data;
    of.weight_stride = weight.strides[0];
  };
  add(problem.q, "q_weight", *options.q_weight);
  add(problem.k, "k_weight", *options.k_weight);
  problem.eps = check.eps(options.eps);
  problem.zero_centered = options.zero_centered;
}

void add_cache(RopeProblem& problem, const Checks& check, const PagedCache& cache,
               const IndexView& slots) {
  if (cache.keys.rank() != 4) {
    fail(check.op(), "the cache's keys have shape {}; expected [pages, page size, heads, dim]",
         to_string(cache.keys.shape));
  }
  problem.pages = cache.keys.shape[0];
  problem.page_size = cache.keys.shape[1];
  const auto add = [&](RopeProblem::Operand& of, std::string_view name, const View& pages) {
    const Dims shape{problem.pages, problem.page_size, of.heads, problem.dim};
    of.out = output(check, name, pages, shape, problem.dtype);
    of.out.page_stride = of.out.batch_stride;
    of.is_cached = true;
  };
  add(problem.k, "the cache of keys", cache.keys);
  add(problem.v, "the cache of values", cache.values);
  problem.slots = check.indices("slots", slots, {problem.batch, problem.tokens});
  const std::int64_t room = problem.pages * problem.page_size;
  for (std::int64_t i = 0; check.device() == Device::cpu() && i < element_count(slots.shape); ++i) {
    const std::int64_t slot = problem.slots.at(i / problem.tokens, i % problem.tokens);
    if (slot >= room) fail(check.op(), "slots has {}, but the cache has {} slots", slot, room);
  }
}

}  // namespace

std::optional<RopeProblem> rope_problem(Device device, const View& q_out, const View& k_out,
                                        const ConstView& q, const ConstView& k,
                                        const IndexView& positions, const ConstView& frequencies,
                                        const RopeOptions& options) {
  const Checks check("rope", device);
  RopeProblem problem = rotation(check, q, k, positions, frequencies, options.factor);
  problem.q.out = output(check, "q_out", q_out, q.shape, q.dtype);
  problem.k.out = output(check, "k_out", k_out, k.shape, q.dtype);
  for (const View& out : {q_out, k_out}) {
    check.apart(out, "q", q);
    check.apart(out, "k", k);
    check.apart(out, "frequencies", frequencies);
  }
  check.apart(q_out, "k_out", k_out);
  if (q.count() == 0 && k.count() == 0) return std::nullopt;
  return problem;
}

void rope(const View& q_out, const View& k_out, const ConstView& q, const ConstView& k,
          const IndexView& positions, const ConstView& frequencies, Stream stream,
          const RopeOptions& options) {
  const auto problem = rope_problem(q.device, q_out, k_out, q, k, positions, frequencies, options);
  if (problem) backend_for(q.device).rope(*problem, stream);
}

void rope_and_cache(const View& q_out, const PagedCache& cache, const ConstView& q,
                    const ConstView& k, const ConstView& v, const IndexView& positions,
                    const IndexView& slots, Stream stream, const RopeAndCacheOptions& options) {
  const Checks check("rope_and_cache", q.device);
  RopeProblem problem = rotation(check, q, k, positions, options.frequencies, options.factor);
  problem.q.out = output(check, "q_out", q_out, q.shape, q.dtype);
  problem.v = input(check, "v", v, q);
  problem.v.turns = false;
  check.shape("v", v, k.shape);
  add_norms(problem, check, options);
  add_cache(problem, check, cache, slots);
  for (const View& out : {q_out, cache.keys, cache.values}) {
    check.apart(out, "q", q);
    check.apart(out, "k", k);
    check.apart(out, "v", v);
  }
  check.apart(cache.keys, "the cache of values", cache.values);
  if (q.count() > 0 || k.count() > 0) backend_for(q.device).rope(problem, stream);
}

}  // namespace samebits
