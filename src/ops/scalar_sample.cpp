// Sampling to the letter of its definition: it sorts, and settles what is kept before it draws.
// Scoring has no shortcut to leave out.
#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "arith/tree.h"
#include "core/dispatch.h"
#include "core/float_environment.h"
#include "ops/problems.h"
#include "ops/scalar_tree.h"
#include "samebits/scalar.h"

namespace samebits::scalar {
namespace {

// For a row with no NaN.
float least_kept(const std::vector<float>& logits, const arith::SampleSettings& settings,
                 const arith::Tempered& tempered) {
  std::vector<float> kept = logits;
  std::erase_if(kept, [&](float logit) { return !tempered.passes_min_p(logit); });
  std::ranges::sort(kept, std::greater{});
  if (settings.top_k > 0 && settings.top_k < std::ssize(kept)) kept.resize(settings.top_k);
  if (settings.top_p == 1.0F) return kept.back();
  const auto mass_where = [&](auto holds) {
    return tree_of(logits, [&](float logit) { return holds(logit) ? tempered.mass(logit) : 0.0F; });
  };
  const float wanted = settings.top_p * mass_where([&](float x) { return x >= kept.back(); });
  return std::partition_point(kept.begin() + 1, kept.end(), [&](float logit) {
    return mass_where([&](float x) { return x > logit; }) < wanted;
  })[-1];
}

// As much of a Row of arith::Sampler as arith::Scorer needs.
struct Row {
  std::vector<float> logits;

  Row(const RowProblem& p, std::int64_t number) : logits(p.width) {
    const std::int64_t first = p.rows.offsets(number).of[RowProblem::kX];
    for (std::int64_t i = 0; i < p.width; ++i) {
      logits[i] = load_float(p.x.data, p.x.dtype, first + i * p.x.stride);
    }
  }

  float logit(int token) const { return logits[token]; }
  float largest() const {
    return std::accumulate(logits.begin(), logits.end(), -INFINITY, arith::Larger{});
  }
  float tree(const std::function<float(float)>& map) const { return tree_of(logits, map); }
};

void sample_row(const SampleProblem& p, std::int64_t row) {
  const Row own_row(p.logits, row);
  const std::vector<float>& logits = own_row.logits;
  const arith::SampleSettings settings = p.settings(row);
  const arith::Tempered tempered(settings, own_row.largest());
  const float total = tree_of(logits, [&](float logit) { return tempered.mass(logit); });

  std::vector<float> keys = logits;
  std::ranges::replace_if(keys, [](float key) { return arith::is_nan(key); }, -INFINITY);
  if (settings.temperature != 0.0F && !arith::is_nan(total)) {
    const float least = least_kept(logits, settings, tempered);
    for (std::uint32_t i = 0; i < keys.size(); ++i) {
      const auto words =
          arith::random_words(settings.seed, settings.position, i / arith::kQuadTokens);
      const float noise = arith::gumbel(words.of[i % arith::kQuadTokens]);
      keys[i] = logits[i] >= least ? tempered.shifted(logits[i]) + noise : -INFINITY;
    }
  }
  p.tokens[row] = std::ranges::max_element(keys) - keys.begin();
  const float own = logits[p.tokens[row]];
  p.logprobs[row] = tempered.logprob(own, total);
  if (p.ranks == nullptr) return;
  p.ranks[row] = std::ranges::count_if(logits, [&](float logit) { return logit >= own; });
}

}  // namespace

void sample(const Samples& out, const ConstView& logits, const IndexView& seeds,
            const IndexView& positions, const SampleOptions& options) {
  const auto problem = sample_problem(Device::cpu(), out, logits, seeds, positions, options);
  const FloatEnvironment environment;
  for (std::int64_t row = 0; problem && row < logits.shape[0]; ++row) sample_row(*problem, row);
}

void logprobs(const Scores& out, const ConstView& logits, const IndexView& tokens,
              const LogprobOptions& options) {
  const auto problem = score_problem(Device::cpu(), out, logits, tokens, options);
  const FloatEnvironment environment;
  for (std::int64_t number = 0; problem && number < logits.shape[0]; ++number) {
    Row row(problem->logits, number);
    problem->solve<float>(row, number, true);
  }
}

}  // namespace samebits::scalar
