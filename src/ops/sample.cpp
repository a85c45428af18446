#include "samebits/sample.h"

#include "core/fail.h"
#include "ops/backends.h"
#include "ops/checks.h"
#include "ops/problems.h"

namespace samebits {
namespace {

// One token of each row is drawn, or scored.
RowProblem logits_of(const Checks& check, const ConstView& logits) {
  check.input("logits", logits);
  check.floating("logits", logits);
  if (logits.rank() != 2 || logits.shape[1] < 1 ||
      logits.shape[1] > SampleProblem::kLargestVocabulary) {
    fail(check.op(), "logits has shape {}; expected [rows, vocabulary], with 1 to {} tokens",
         to_string(logits.shape), SampleProblem::kLargestVocabulary);
  }
  RowProblem problem;
  problem.x = {logits.data, logits.dtype, logits.strides[1]};
  problem.width = logits.shape[1];
  RowProblem::Offsets strides{};
  strides.of[RowProblem::kX] = logits.strides[0];
  strides.of[RowProblem::kSummary] = 1;
  problem.rows.append(logits.shape[0], strides);
  return problem;
}

void set_top_k(SampleProblem& problem, const Checks& check,
               const std::variant<std::int64_t, IndexView>& given, std::int64_t rows) {
  const auto check_count = [](std::int64_t k, std::optional<std::int64_t> row) {
    if (k >= -1) return;
    fail("sample", "top_k={}{}; expected a count, or 0 for all", k,
         row ? formatted(" in row {}", *row) : "");
  };
  if (const auto* number = std::get_if<std::int64_t>(&given)) {
    problem.top_k = *number;
    return check_count(*number, std::nullopt);
  }
  problem.top_k_of_rows = check.indices("top_k", std::get<IndexView>(given), {rows});
  for (std::int64_t row = 0; check.device() == Device::cpu() && row < rows; ++row) {
    check_count(problem.top_k_of_rows.at(row), row);
  }
}

}  // namespace

std::optional<SampleProblem> sample_problem(Device device, const Samples& out,
                                            const ConstView& logits, const IndexView& seeds,
                                            const IndexView& positions,
                                            const SampleOptions& options) {
  const Checks check("sample", device);
  SampleProblem problem;
  problem.logits = logits_of(check, logits);
  const std::int64_t rows = logits.shape[0];
  problem.seeds = check.indices("seeds", seeds, {rows});
  problem.positions = check.indices("positions", positions, {rows});
  problem.temperature =
      check.setting("temperature", options.temperature, rows, arith::kLargest<float>);
  problem.top_p = check.setting("top_p", options.top_p, rows, 1);
  problem.min_p = check.setting("min_p", options.min_p, rows, 1);
  set_top_k(problem, check, options.top_k, rows);
  problem.tokens = check.results("tokens", out.tokens, rows, "rows");
  problem.logprobs = check.results("logprobs", out.logprobs, rows, "rows");
  if (!out.ranks.empty()) problem.ranks = check.results("ranks", out.ranks, rows, "rows");
  if (rows == 0) return std::nullopt;
  return problem;
}

void sample(const Samples& out, const ConstView& logits, const IndexView& seeds,
            const IndexView& positions, Stream stream, const SampleOptions& options) {
  const auto problem = sample_problem(logits.device, out, logits, seeds, positions, options);
  if (problem) backend_for(logits.device).sample(*problem, stream);
}

std::optional<ScoreProblem> score_problem(Device device, const Scores& out, const ConstView& logits,
                                          const IndexView& tokens, const LogprobOptions& options) {
  const Checks check("logprobs", device);
  const auto result = [&](std::string_view name, const View& view, const Dims& shape) {
    check.output(name, view, shape);
    check.dtype(name, view, DType::kFloat32);
    check.contiguous(name, view);
    check.apart(view, "logits", logits);
    return static_cast<float*>(view.data);
  };
  ScoreProblem p;
  p.logits = logits_of(check, logits);
  const std::int64_t rows = logits.shape[0];
  p.tokens = check.indices("tokens", tokens, {rows});
  p.temperature = check.setting("temperature", options.temperature, rows, arith::kLargest<float>);
  p.logprobs = result("logprobs", out.logprobs, {rows});
  p.normalizers =
      reinterpret_cast<arith::Normalizer*>(result("normalizers", out.normalizers, {rows, 2}));
  if (out.entropies) p.entropies = result("entropies", *out.entropies, {rows});
  for (std::int64_t row = 0; device == Device::cpu() && row < rows; ++row) {
    const std::int64_t token = p.tokens.at(row);
    if ((token >= 0 && token < p.logits.width) || token == kIgnoredToken) continue;
    fail(check.op(), "a token is {}; expected 0 to {}, or {} for none", token, p.logits.width - 1,
         kIgnoredToken);
  }
  if (rows == 0) return std::nullopt;
  return p;
}

void logprobs(const Scores& out, const ConstView& logits, const IndexView& tokens, Stream stream,
              const LogprobOptions& options) {
  const auto problem = score_problem(logits.device, out, logits, tokens, options);
  if (problem) backend_for(logits.device).score(*problem, stream);
}

}  // namespace samebits
