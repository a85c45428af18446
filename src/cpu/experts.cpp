// A mixture of experts on the CPU. Beside the products these steps take no time, so they are the
// plain loops of their definitions.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "arith/tree.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace samebits::cpu {
namespace {

// The tree of term(0) to term(count - 1), with each sum rounded to T.
template <class T = float, class Term>
float tree(std::int64_t count, Term term) {
  arith::TreeSum<float, 63> sum(count);
  float total = 0.0F;
  for (std::int64_t i = 0; i < count; ++i) {
    total = sum.push(term(i), [](float a, float b) { return arith::round_to<T>(a + b); });
  }
  return total;
}

void run(const RouteProblem& p) {
  parallel_for(p.tokens, [&](std::int64_t token) {
    const auto logit = [&](std::int64_t expert) { return load_float(p.logits, token, expert); };
    float largest = -INFINITY;
    for (int i = 0; i < p.experts; ++i) largest = arith::Larger{}(largest, logit(i));
    const auto term = [&](std::int64_t i) { return arith::softmax_term(logit(i), largest); };
    const arith::Softmax softmax(largest, tree(p.experts, term));

    std::vector<std::uint32_t> keys(p.experts);
    for (int i = 0; i < p.experts; ++i) keys[i] = p.key(logit(i), i, softmax);
    std::int64_t* choices = p.choices + token * p.k;
    for (int i = 0; i < p.k; ++i) {
      choices[i] = std::ranges::max_element(keys) - keys.begin();
      keys[choices[i]] = 0;
    }
    const auto score = [&](std::int64_t i) { return p.router.score(logit(choices[i]), softmax); };
    const float total = tree(p.k, score);
    for (int i = 0; i < p.k; ++i) {
      p.weights[token * p.k + i] = arith::narrow<float>(p.router.weight(score(i), total));
    }
  });
}

void run(const SortProblem& p) {
  std::vector<std::int32_t> next(p.experts + 1);
  for (int choice = 0; choice < p.count; ++choice) {
    if (const int expert = p.expert_of(choice); expert >= 0) ++next[expert + 1];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::ranges::copy(next, p.offsets);
  std::fill_n(p.tokens, p.count, -1);
  for (int choice = 0; choice < p.count; ++choice) {
    const int expert = p.expert_of(choice);
    p.places[choice] = expert < 0 ? -1 : next[expert]++;
    if (expert >= 0) p.tokens[p.places[choice]] = choice / p.k;
  }
}

// Row `row` of `out` becomes row `token` of x, or zeros if there is no x.
void write_row(const Matrix<void>& out, std::int64_t row, std::int64_t width,
               const Matrix<const void>* x = nullptr, std::int64_t token = 0) {
  with_any(out.dtype, [&]<class T>(T) {
    for (std::int64_t i = 0; i < width; ++i) {
      static_cast<T*>(out.data)[out.at(row, i)] =
          x == nullptr ? T{} : static_cast<const T*>(x->data)[x->at(token, i)];
    }
  });
}

void run(const GatherProblem& p) {
  parallel_for(p.rows, [&](std::int64_t row) {
    const std::int64_t token = p.tokens.at(row);
    write_row(p.out, row, p.width, token >= 0 && token < p.token_count ? &p.x : nullptr, token);
  });
}

void run(const ClearProblem& p) {
  for (int row = 0; row < p.groups.start(0); ++row) write_row(p.out, row, p.width);
  for (int row = p.groups.start(p.groups.count); row < p.groups.rows; ++row) {
    write_row(p.out, row, p.width);
  }
}

template <class T>
void combine(const CombineProblem& p, std::int64_t token) {
  struct Term {
    int place;
    float weight;
  };
  const ChosenRows& chosen = p.chosen;
  std::vector<std::vector<Term>> runs(p.shards);
  for (int choice = 0; choice < chosen.k; ++choice) {
    const int place = chosen.place(token, choice);
    if (place < 0) continue;
    int shard = 0;
    while (p.end_of_run(shard) <= place) ++shard;
    std::vector<Term>& terms = runs[shard];
    terms.insert(std::ranges::upper_bound(terms, place, {}, &Term::place),
                 {place, chosen.weight(token, choice)});
  }
  for (std::int64_t column = 0; column < chosen.width; ++column) {
    const float total = tree<T>(p.shards, [&](std::int64_t shard) {
      float sum = 0.0F;
      for (const auto [place, weight] : runs[shard]) {
        sum = fmaf(weight, load_float(chosen.rows, place, column), sum);
      }
      return arith::finish_run<T>(sum);
    });
    static_cast<T*>(p.out.data)[p.out.at(token, column)] = arith::narrow<T>(total);
  }
}

void run(const CombineProblem& p) {
  parallel_for(p.chosen.tokens, [&](std::int64_t token) {
    with_float(p.out.dtype, [&]<class T>(T) { combine<T>(p, token); });
  });
}

void run(const CombineGradientProblem& p) {
  const ChosenRows& chosen = p.chosen;
  parallel_for(chosen.tokens, [&](std::int64_t token) {
    for (int choice = 0; choice < chosen.k; ++choice) {
      const int place = chosen.place(token, choice);
      const float total = tree(place < 0 ? 0 : chosen.width, [&](std::int64_t column) {
        const float gradient = load_float(p.gradient, token, column);
        store_float(p.of_rows.data, p.of_rows.dtype, p.of_rows.at(place, column),
                    gradient * chosen.weight(token, choice));
        return gradient * load_float(chosen.rows, place, column);
      });
      store_float(p.of_weights.data, DType::kFloat32, p.of_weights.at(token, choice),
                  arith::row_mean(total, 1));
    }
  });
}

}  // namespace

void expert_step(const ExpertStep& step) {
  std::visit([](const auto& problem) { run(problem); }, step);
}

void grouped_gemm(const GroupedProblem& problem) {
  for (int group = 0; group < problem.groups.count; ++group) {
    const GemmProblem part = problem.part(group, problem.groups.range(group));
    if (part.m > 0) gemm(part);
  }
}

}  // namespace samebits::cpu
