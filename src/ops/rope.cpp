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

}  // namespace

std::optional<RopeProblem> rope_problem(Device device, const View& q_out, const View& k_out,
                                        const ConstView& q, const ConstView& k,
                                        const IndexView& positions, const ConstView& frequencies,
                                        const RopeOptions& options) {
  const Checks check("rope", device);
  const auto operand = [&](std::string_view name, const ConstView& x, std::string_view out_name,
                           const View& out) {
    check.input(name, x);
    if (x.rank() != 4 || x.shape[3] % 2 != 0) {
      fail(check.op(), "{} has shape {}; expected [batch, tokens, heads, dim], with an even dim",
           name, to_string(x.shape));
    }
    check.shape(name, x, {q.shape[0], q.shape[1], x.shape[2], q.shape[3]});
    check.floating(name, x);
    check.dtype(name, x, q.dtype);
    check.output(out_name, out, x.shape);
    check.dtype(out_name, out, q.dtype);
    return RopeProblem::Operand{heads_of(x), heads_of(out), x.shape[2]};
  };
  RopeProblem problem;
  problem.q = operand("q", q, "q_out", q_out);
  problem.k = operand("k", k, "k_out", k_out);
  problem.dtype = q.dtype;
  problem.batch = q.shape[0];
  problem.tokens = q.shape[1];
  problem.pairs = q.shape[3] / 2;
  problem.positions = check.indices("positions", positions, {problem.batch, problem.tokens});
  check.input("frequencies", frequencies);
  check.shape("frequencies", frequencies, {problem.pairs});
  check.dtype("frequencies", frequencies, DType::kFloat32);
  problem.frequencies = static_cast<const float*>(frequencies.data);
  problem.frequency_stride = frequencies.strides[0];
  problem.factor = to_fp32(options.factor);
  if (!std::isfinite(problem.factor)) {
    fail(check.op(), "factor={}; it must be finite in fp32", options.factor);
  }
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

}  // namespace samebits
