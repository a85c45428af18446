#pragma once

#include <cstdint>

#include "arith/sampling.h"
#include "arith/scores.h"
#include "core/operands.h"
#include "core/row_problem.h"
#include "samebits/logprobs.h"

namespace samebits {

// The arguments have been checked, but on a GPU not the rows' own settings. There is at least one
// row, of 1 to kLargestVocabulary logits.
struct SampleProblem {
  static constexpr std::int64_t kLargestVocabulary = 1 << 30;

  // The logits are its x, and a row's offset of kSummary is its number.
  RowProblem logits;
  Indices seeds;
  Indices positions;
  RowNumbers temperature;
  RowNumbers top_p;
  RowNumbers min_p;
  std::int64_t top_k = 0;
  Indices top_k_of_rows;
  std::int64_t* tokens = nullptr;
  float* logprobs = nullptr;
  std::int64_t* ranks = nullptr;  // or null

  SAMEBITS_HD arith::SampleSettings settings(std::int64_t row) const {
    return {static_cast<std::uint64_t>(seeds.at(row)),
            static_cast<std::uint64_t>(positions.at(row)),
            temperature.at(row),
            top_k_of_rows.exists() ? top_k_of_rows.at(row) : top_k,
            top_p.at(row),
            min_p.at(row)};
  }

  // For a Row of arith::Sampler. Every thread that shares the row calls this, and one `writes`.
  template <class T, class Row>
  SAMEBITS_HD void solve(Row& row, std::int64_t number, bool writes) const {
    const arith::Sample drawn = arith::Sampler<T, Row>(row, settings(number)).draw();
    if (ranks != nullptr) {
      const float own = row.logit(drawn.token);
      const int rank = row.count([&](float logit) { return logit >= own; });
      if (writes) ranks[number] = rank;
    }
    if (!writes) return;
    tokens[number] = drawn.token;
    logprobs[number] = drawn.logprob;
  }
};

// The same for rows whose tokens are given.
struct ScoreProblem {
  RowProblem logits;
  Indices tokens;
  RowNumbers temperature;
  float* logprobs = nullptr;
  arith::Normalizer* normalizers = nullptr;
  float* entropies = nullptr;  // or null

  template <class T, class Row>
  SAMEBITS_HD void solve(Row& row, std::int64_t number, bool writes) const {
    const std::int64_t token = tokens.at(number);
    const bool exists = token >= 0 && token < logits.width;
    const arith::Scorer<Row> scorer(row, temperature.at(number), exists || token == kIgnoredToken);
    if (entropies != nullptr) {
      const float entropy = scorer.entropy();
      if (writes) entropies[number] = entropy;
    }
    if (!writes) return;
    normalizers[number] = scorer.normalizer();
    logprobs[number] =
        token == kIgnoredToken ? 0.0F : scorer.logprob(exists ? static_cast<int>(token) : 0);
  }
};

}  // namespace samebits
