// The steps around a mixture of experts' products. Their arguments have been checked, and their
// outputs are not empty. A choice is one of a token's k experts.
#pragma once

#include <cstdint>
#include <variant>

#include "arith/routing.h"
#include "core/dispatch.h"
#include "core/grouped_problem.h"

namespace samebits {

template <class Void>
SAMEBITS_HD float load_float(const Matrix<Void>& matrix, std::int64_t row, std::int64_t column) {
  return load_float(matrix.data, matrix.dtype, matrix.at(row, column));
}

struct RouteProblem {
  Matrix<const void> logits;
  Matrix<const void> bias;  // one row, or none if its data is null
  arith::Router router;
  std::int64_t tokens = 0;
  int experts = 0;
  int k = 0;
  float* weights = nullptr;
  std::int64_t* choices = nullptr;

  // Without a bias the logits decide, since scores can tie where they do not.
  SAMEBITS_HD std::uint32_t key(float logit, int expert, const arith::Softmax& softmax) const {
    if (bias.data == nullptr) return arith::rank_key(logit);
    return arith::rank_key(router.score(logit, softmax) + load_float(bias, 0, expert));
  }
};

struct SortProblem {
  // A GPU cuts the choices into at most kMostChunks of at least kLeastChunk.
  static constexpr int kLeastChunk = 2048;
  static constexpr int kMostChunks = 64;

  Indices choices;
  int count = 0;  // of choices, which may be 0
  int k = 1;
  std::int64_t first_expert = 0;
  int experts = 0;
  std::int32_t* offsets = nullptr;
  std::int32_t* tokens = nullptr;
  std::int32_t* places = nullptr;
  std::int32_t* chunk_counts = nullptr;  // [chunks, experts], if there are several

  static int chunks(std::int64_t count) {
    return static_cast<int>(lesser(greater(ceil_div(count, kLeastChunk), 1), kMostChunks));
  }

  // Counted from the first expert, or -1 for one that has no offset.
  SAMEBITS_HD int expert_of(int choice) const {
    const std::int64_t expert = choices.at(choice / k, choice % k);
    const bool is_own = expert >= first_expert && expert < first_expert + experts;
    return is_own ? static_cast<int>(expert - first_expert) : -1;
  }
};

struct GatherProblem {
  Matrix<void> out;
  Matrix<const void> x;
  Indices tokens;
  std::int64_t rows = 0;
  std::int64_t token_count = 0;
  std::int64_t width = 0;
};

// Zeros for the rows of no group.
struct ClearProblem {
  Matrix<void> out;
  Groups groups;
  std::int64_t width = 0;
};

// The rows that tokens have chosen.
struct ChosenRows {
  Matrix<const void> rows;
  Matrix<const void> weights;  // fp32, or all 1 if its data is null
  Indices places;
  Groups groups;
  std::int64_t tokens = 0;
  std::int64_t width = 0;
  int k = 0;

  // Or -1.
  SAMEBITS_HD int place(std::int64_t token, int choice) const {
    const std::int64_t row = places.at(token, choice);
    return row >= 0 && row < groups.rows ? static_cast<int>(row) : -1;
  }

  SAMEBITS_HD float weight(std::int64_t token, int choice) const {
    if (weights.data == nullptr) return 1.0F;
    return static_cast<const float*>(weights.data)[weights.at(token, choice)];
  }
};

struct CombineProblem {
  ChosenRows chosen;
  Matrix<void> out;
  int shards = 1;

  // The row after a run of experts' last. The last run, and any later, has all that are left.
  SAMEBITS_HD int end_of_run(int shard) const {
    const Groups& groups = chosen.groups;
    return shard + 1 < shards ? groups.start((shard + 1) * (groups.count / shards)) : groups.rows;
  }
};

struct CombineGradientProblem {
  ChosenRows chosen;
  Matrix<const void> gradient;
  Matrix<void> of_rows;
  Matrix<void> of_weights;
};

using ExpertStep = std::variant<RouteProblem, SortProblem, GatherProblem, ClearProblem,
                                CombineProblem, CombineGradientProblem>;

}  // namespace samebits
