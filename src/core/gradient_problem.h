// The backward passes of the row operations and of an embedding. The arguments have been checked,
// and there is at least one value.
#pragma once

#include <cstdint>

#include "arith/row_gradients.h"
#include "arith/scores.h"
#include "core/integer.h"
#include "core/operands.h"
#include "core/row_problem.h"
#include "samebits/logprobs.h"

namespace samebits {

struct RowGradientProblem {
  enum class Formula : std::uint8_t {
    kActivation,
    kSoftcap,
    kNorm,
    kSoftmax,
    kLogSoftmax,
    kLogprobs
  };

  // A norm's weight gets its gradient from sums of this many rows each, which are subtrees.
  static constexpr int kPartRows = 256;

  Formula formula = Formula::kActivation;
  // Its `second` is the result's gradient, and its `out` is x's. A row's offset of kSummary is its
  // number.
  RowProblem row;
  RowOperand<const void> third;  // see arith::Point; it has the offsets of kTotal
  void* of_up = nullptr;         // laid out as `out` is

  // For a norm whose weight's gradient is wanted.
  arith::Moments* moments = nullptr;  // [row]
  float* weight_parts = nullptr;      // [parts()][column]

  // For Formula::kLogprobs.
  Indices tokens;
  std::int64_t first_token = 0;
  RowNumbers temperature;
  RowNumbers tops;
  RowNumbers log_totals;
  RowNumbers of_logprobs;
  RowNumbers entropies;
  RowNumbers of_entropies;

  SAMEBITS_HD std::int64_t parts() const { return ceil_div(row.rows.count, kPartRows); }
  bool needs_whole_row() const {
    return formula == Formula::kNorm || formula == Formula::kSoftmax ||
           formula == Formula::kLogSoftmax;
  }
};

// Every thread that shares a Row of arith/row_gradients.h calls `solve`, and one `leads`.
template <RowGradientProblem::Formula kFormula, Activation kWhich = Activation{}>
struct RowGradient {
  template <class Row>
  SAMEBITS_HD static void solve(const RowGradientProblem& p, Row& row, std::int64_t number,
                                [[maybe_unused]] bool leads) {
    using enum RowGradientProblem::Formula;
    if constexpr (kFormula == kActivation) {
      arith::activation_gradient<kWhich>(row);
    } else if constexpr (kFormula == kSoftcap) {
      arith::softcap_gradient(row, p.row.softcap);
    } else if constexpr (kFormula == kNorm) {
      const arith::Moments moments =
          arith::norm_gradient(row, p.row.width, p.row.eps, p.row.centers, p.row.weight_offset);
      if (leads && p.moments != nullptr) p.moments[number] = moments;
    } else if constexpr (kFormula == kSoftmax) {
      arith::softmax_gradient(row);
    } else if constexpr (kFormula == kLogSoftmax) {
      arith::log_softmax_gradient(row);
    } else {
      const std::int64_t token = p.tokens.at(number);
      const std::int64_t column = token < 0 ? -1 : token - p.first_token;
      const arith::ScoreGradient gradient(p.temperature.at(number),
                                          {p.tops.at(number), p.log_totals.at(number)},
                                          token == kIgnoredToken ? 0.0F : p.of_logprobs.at(number),
                                          p.entropies.at(number), p.of_entropies.at(number));
      row.write([=](const arith::Point& at) { return gradient(at.x, at.column == column); });
    }
  }
};

// Returns visit(the problem's RowGradient).
template <class Visit>
auto with_gradient(const RowGradientProblem& p, Visit visit) {
  using Formula = RowGradientProblem::Formula;
  if (p.formula == Formula::kSoftcap) return visit(RowGradient<Formula::kSoftcap>{});
  if (p.formula == Formula::kNorm) return visit(RowGradient<Formula::kNorm>{});
  if (p.formula == Formula::kSoftmax) return visit(RowGradient<Formula::kSoftmax>{});
  if (p.formula == Formula::kLogSoftmax) return visit(RowGradient<Formula::kLogSoftmax>{});
  if (p.formula == Formula::kLogprobs) return visit(RowGradient<Formula::kLogprobs>{});
  return arith::with_activation(p.row.activation, [&]<Activation kWhich>() {
    return visit(RowGradient<Formula::kActivation, kWhich>{});
  });
}

// The table's gradient is contiguous, and is zero to start with.
struct EmbeddingGradientProblem {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t vocabulary = 0;
  RowOperand<const void> gradient;
  std::int64_t row_stride = 0;
  Indices sorted_tokens;
  Indices order;
  RowOperand<void> of_weight;

  // Whether this place of the order is the first of a token that has a row in the table.
  SAMEBITS_HD bool starts_run(std::int64_t place) const {
    const std::int64_t token = sorted_tokens.at(place);
    return token >= 0 && token < vocabulary && (place == 0 || sorted_tokens.at(place - 1) != token);
  }

  SAMEBITS_HD std::int64_t end_of_run(std::int64_t place) const {
    const std::int64_t token = sorted_tokens.at(place);
    std::int64_t end = rows;
    while (end - place > 1) {
      const std::int64_t middle = place + (end - place) / 2;
      (sorted_tokens.at(middle) == token ? place : end) = middle;
    }
    return end;
  }

  // Of that place's row of `gradient`. A GPU has not checked the order.
  SAMEBITS_HD std::int64_t offset(std::int64_t place) const {
    return lesser(greater(order.at(place), 0), rows - 1) * row_stride;
  }
};

}  // namespace samebits
