#include "samebits/sample.h"

#include "core/fail.h"
#include "core/float_environment.h"
#include "ops/backends.h"
#include "ops/checks.h"
#include "ops/problems.h"

namespace samebits {
namespace {

void check_range(std::string_view name, double value, std::optional<std::int64_t> row, double least,
                 double greatest, std::string_view expected) {
  if (value >= least && value <= greatest) return;
  fail("sample", "{}={:g}{}; expected {}", name, value, row ? formatted(" in row {}", *row) : "",
       expected);
}

SampleProblem::Setting setting(const Checks& check, std::string_view name,
                               const std::variant<double, ConstView>& given, std::int64_t rows,
                               double greatest, std::string_view expected) {
  if (const auto* number = std::get_if<double>(&given)) {
    check_range(name, *number, std::nullopt, 0, greatest, expected);
    return {.of_all = to_fp32(*number)};
  }
  const auto& view = std::get<ConstView>(given);
  check.input(name, view);
  check.shape(name, view, {rows});
  check.dtype(name, view, DType::kFloat32);
  const SampleProblem::Setting result{.of_rows = static_cast<const float*>(view.data),
                                      .stride = view.strides[0]};
  for (std::int64_t row = 0; check.device() == Device::cpu() && row < rows; ++row) {
    check_range(name, result.at(row), row, 0, greatest, expected);
  }
  return result;
}

void set_top_k(SampleProblem& problem, const Checks& check,
               const std::variant<std::int64_t, IndexView>& given, std::int64_t rows) {
  const auto check_count = [](std::int64_t k, std::optional<std::int64_t> row) {
    check_range("top_k", static_cast<double>(k), row, -1, INFINITY, "a count, or 0 for all");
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

template <class T>
T* results(std::string_view name, std::span<T> span, std::int64_t rows) {
  if (std::ssize(span) != rows) {
    fail("sample", "{} has {} elements; expected one for each of {} rows", name, span.size(), rows);
  }
  return span.data();
}

}  // namespace

std::optional<SampleProblem> sample_problem(Device device, const Samples& out,
                                            const ConstView& logits, const IndexView& seeds,
                                            const IndexView& positions,
                                            const SampleOptions& options) {
  const Checks check("sample", device);
  check.input("logits", logits);
  check.floating("logits", logits);
  if (logits.rank() != 2 || logits.shape[1] < 1 ||
      logits.shape[1] > SampleProblem::kLargestVocabulary) {
    fail(check.op(), "logits has shape {}; expected [rows, vocabulary], with 1 to {} tokens",
         to_string(logits.shape), SampleProblem::kLargestVocabulary);
  }
  const std::int64_t rows = logits.shape[0];
  SampleProblem problem;
  problem.logits.x = {logits.data, logits.dtype, logits.strides[1]};
  problem.logits.width = logits.shape[1];
  RowProblem::Offsets strides{};
  strides.of[RowProblem::kX] = logits.strides[0];
  strides.of[RowProblem::kSummary] = 1;
  problem.logits.rows.append(rows, strides);
  problem.seeds = check.indices("seeds", seeds, {rows});
  problem.positions = check.indices("positions", positions, {rows});
  problem.temperature = setting(check, "temperature", options.temperature, rows,
                                arith::kLargest<float>, "a finite number of at least 0");
  problem.top_p = setting(check, "top_p", options.top_p, rows, 1, "a number from 0 to 1");
  problem.min_p = setting(check, "min_p", options.min_p, rows, 1, "a number from 0 to 1");
  set_top_k(problem, check, options.top_k, rows);
  problem.tokens = results("tokens", out.tokens, rows);
  problem.logprobs = results("logprobs", out.logprobs, rows);
  if (!out.ranks.empty()) problem.ranks = results("ranks", out.ranks, rows);
  if (rows == 0) return std::nullopt;
  return problem;
}

void sample(const Samples& out, const ConstView& logits, const IndexView& seeds,
            const IndexView& positions, Stream stream, const SampleOptions& options) {
  const auto problem = sample_problem(logits.device, out, logits, seeds, positions, options);
  if (problem) backend_for(logits.device).sample(*problem, stream);
}

}  // namespace samebits
