// For attention's backward pass on the host: a sequence's queries, in the order in which they join
// the chains of its keys' gradients.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "arith/attention_gradients.h"
#include "arith/tree.h"
#include "core/attention_problem.h"

namespace samebits {

// One head of one query.
template <class T>
struct OrderedRow {
  T q[kLargestHead];
  T gradient[kLargestHead];
  int number;  // as AttentionProblem::query takes it
  KeySpan keys;
  float offset;  // see arith::offset_of
  float mean;    // see arith::mean_term
};

// It also stores the row's term of its sink's gradient.
template <class T>
OrderedRow<T> read_row(const AttentionGradientProblem& problem, const Sequence& s, int head,
                       int number) {
  const AttentionProblem& p = problem.forward;
  OrderedRow<T> row{{}, {}, number, p.span(s, p.seen(s, number / p.group)), 0.0F, 0.0F};
  const T* q = p.query<const T>(p.q, s, head, number);
  const T* gradient = p.query<const T>(problem.gradient, s, head, number);
  const T* out = p.query<const T>(p.out, s, head, number);
  float terms[kLargestHead] = {};
  for (int i = 0; i < p.head_size; ++i) {
    terms[i] = arith::mean_term(q[i * p.q.stride], gradient[i * problem.gradient.stride],
                                out[i * p.out.stride]);
  }
  const int query = p.query_number(s, head, number);
  row.offset = arith::offset_of(p.lse[query]);
  row.mean = problem.mean(query, arith::tree(terms, p.head_size, arith::Plus{}));
  problem.store_sink_term(query, row.keys.end, row.mean);
  for (int i = 0; std::isfinite(row.mean) && i < p.head_size; ++i) {
    row.q[i] = q[i * p.q.stride];
    row.gradient[i] = gradient[i * problem.gradient.stride];
  }
  return row;
}

// For one head of keys. Those that see no key come last.
template <class T>
std::vector<OrderedRow<T>> ordered_rows(const AttentionGradientProblem& problem, const Sequence& s,
                                        int head) {
  using enum arith::QueryKind;
  const AttentionProblem& p = problem.forward;
  std::vector<OrderedRow<T>> rows;
  rows.reserve(std::size_t{1} * s.queries * p.group);
  for (const arith::QueryKind kind : {kLeading, kRepeating, kBlind}) {
    for (int query = 0, most = 0; query < s.queries; ++query) {
      const int seen = p.seen(s, query);
      const bool belongs = arith::kind_of_query(seen, most) == kind;
      most = std::max(most, seen);
      for (int i = 0; belongs && i < p.group; ++i) {
        rows.push_back(read_row<T>(problem, s, head, query * p.group + i));
      }
    }
  }
  return rows;
}

// Rounds the chains of a query, or of a key and its value, and adds them to what is in memory.
// `chain(matrix, column)` gives them. The first matrix is multiplied by the scale.
template <class T, std::size_t kCount, class Chain>
void add_gradients(const AttentionProblem& p, T* const (&to)[kCount], Chain chain) {
  arith::Spoilage spoilage;
  for (std::size_t matrix = 0; matrix < kCount; ++matrix) {
    for (int i = 0; i < p.head_size; ++i) spoilage.see(chain(matrix, i));
  }
  for (std::size_t matrix = 0; matrix < kCount; ++matrix) {
    const float factor = matrix == 0 ? p.scale() : 1.0F;
    for (int i = 0; i < p.head_size; ++i) {
      const float own = arith::round_to<T>(spoilage.result(chain(matrix, i), factor));
      to[matrix][i] = arith::narrow<T>(arith::widen(to[matrix][i]) + own);
    }
  }
}

}  // namespace samebits
