// The backward passes in plain loops.
#include <algorithm>
#include <type_traits>
#include <vector>

#include "arith/chain.h"
#include "core/dispatch.h"
#include "core/float_environment.h"
#include "core/ordered_rows.h"
#include "ops/problems.h"
#include "ops/scalar_tree.h"
#include "samebits/scalar.h"

namespace samebits::scalar {
namespace {

// A Row of arith/row_gradients.h.
class Row {
 public:
  Row(const RowGradientProblem& p, std::int64_t number)
      : p_(p), offsets_(p.row.rows.offsets(number)) {}

  arith::Point at(std::int64_t column) const {
    const auto read = [&](const RowOperand<const void>& of, std::int64_t first, float if_absent) {
      if (of.data == nullptr) return if_absent;
      return load_float(of.data, of.dtype, first + column * of.stride);
    };
    return {read(p_.row.x, offsets_.of[RowProblem::kX], 0.0F),
            read(p_.row.second, offsets_.of[RowProblem::kSecond], 0.0F),
            read(p_.third, offsets_.of[RowProblem::kTotal], 0.0F), read(p_.row.weight, 0, 1.0F),
            column};
  }

  template <class Map>
  float tree(Map map) const {
    std::vector<float> terms(p_.row.width);
    for (std::int64_t column = 0; column < p_.row.width; ++column) terms[column] = map(at(column));
    return tree_of(terms);
  }

  template <class Map>
  void write(Map map) const {
    const RowOperand<void>& out = p_.row.out;
    for (std::int64_t column = 0; column < p_.row.width; ++column) {
      const std::int64_t place = offsets_.of[RowProblem::kOut] + column * out.stride;
      const auto result = map(at(column));
      if constexpr (std::is_same_v<decltype(result), const float>) {
        store_float(out.data, out.dtype, place, result);
      } else {
        store_float(out.data, out.dtype, place, result.of_gate);
        store_float(p_.of_up, out.dtype, place, result.of_up);
      }
    }
  }

 private:
  const RowGradientProblem& p_;
  RowProblem::Offsets offsets_;
};

void solve(const std::optional<RowGradientProblem>& problem) {
  const FloatEnvironment environment;
  for (std::int64_t number = 0; problem && number < problem->row.rows.count; ++number) {
    Row row(*problem, number);
    with_gradient(*problem, [&](auto gradient) { gradient.solve(*problem, row, number, true); });
  }
}

void norm_backward(Norm norm, const View& of_x, const ConstView& gradient, const ConstView& x,
                   const NormGradientOptions& options) {
  auto problem = norm_gradient_problem(Device::cpu(), norm, of_x, gradient, x, options);
  std::vector<arith::Moments> moments(problem ? problem->row.rows.count : 0);
  if (problem) problem->moments = moments.data();
  solve(problem);
  const FloatEnvironment environment;
  for (std::int64_t column = 0; options.of_weight && column < x.shape[-1]; ++column) {
    std::vector<float> terms(moments.size());
    for (std::int64_t number = 0; problem && number < std::ssize(terms); ++number) {
      const arith::Point point = Row(*problem, number).at(column);
      terms[number] = arith::norm_weight_term(point.gradient, point.x, moments[number]);
    }
    const float tree = terms.empty() ? 0.0F : tree_of(terms);
    const View& to = *options.of_weight;
    store_float(to.data, to.dtype, column * to.strides[0], arith::row_mean(tree, 1));
  }
}

// One head of a sequence's keys. It holds every pair's weight, and the gradient of its score.
template <class T>
void attend_backward(const AttentionGradientProblem& problem, const Sequence& s, int head) {
  const AttentionProblem& p = problem.forward;
  const std::vector<OrderedRow<T>> rows = ordered_rows<T>(problem, s, head);
  const std::int64_t count = std::ssize(rows);
  const auto chain = [](std::int64_t length, auto left, auto right) {
    std::vector<T> x(length);
    std::vector<T> w(length);
    for (int i = 0; i < length; ++i) {
      x[i] = left(i);
      w[i] = right(i);
    }
    return arith::chain<T>(0.0F, x.data(), 1, w.data(), 1, length);
  };
  const auto k = [&](int key) { return p.key<T>(p.k, s, head, key); };

  std::vector<std::vector<T>> weights(count, std::vector<T>(s.keys));
  std::vector<std::vector<T>> of_scores = weights;
  for (std::int64_t i = 0; i < count; ++i) {
    const OrderedRow<T>& row = rows[i];
    for (int key = row.keys.first; key < row.keys.end; ++key) {
      const T* v = p.key<T>(p.v, s, head, key);
      const float score = p.score(arith::chain<T>(0.0F, row.q, 1, k(key), p.k.stride, p.head_size));
      const float of_weight = arith::chain<T>(0.0F, row.gradient, 1, v, p.v.stride, p.head_size);
      const float weight = arith::attention_power(score, p.rate, row.offset);
      weights[i][key] = arith::narrow<T>(weight);
      const float factor = p.has_cap() ? arith::weight_through_cap(weight, score) : weight;
      of_scores[i][key] = arith::narrow<T>(arith::score_gradient(factor, of_weight, row.mean));
    }
    T* const to[] = {p.query<T>(problem.of_q, s, head, row.number)};
    std::fill_n(to[0], p.head_size, T{});
    add_gradients(p, to, [&](std::size_t, int column) {
      return chain(
          row.keys.end, [&](int key) { return of_scores[i][key]; },
          [&](int key) { return row.keys.has(key) ? k(key)[column * p.k.stride] : T{}; });
    });
  }
  for (int key = s.first_key; key < s.keys; ++key) {
    T* const to[] = {p.key<T>(problem.of_k, s, head, key), p.key<T>(problem.of_v, s, head, key)};
    add_gradients(p, to, [&](std::size_t matrix, int column) {
      return chain(
          count, [&](int i) { return (matrix == 0 ? of_scores : weights)[i][key]; },
          [&](int i) { return (matrix == 0 ? rows[i].q : rows[i].gradient)[column]; });
    });
  }
}

void clear(const View& dense) {
  std::fill_n(static_cast<std::byte*>(dense.data), dense.bytes(), std::byte{});
}

}  // namespace

void activate_backward(Activation activation, const View& of_x, const ConstView& gradient,
                       const ConstView& x) {
  solve(activation_gradient_problem(Device::cpu(), activation, of_x, gradient, x));
}

void rms_norm_backward(const View& of_x, const ConstView& gradient, const ConstView& x,
                       const NormGradientOptions& options) {
  norm_backward(Norm::kRms, of_x, gradient, x, options);
}

void layer_norm_backward(const View& of_x, const ConstView& gradient, const ConstView& x,
                         const NormGradientOptions& options) {
  norm_backward(Norm::kLayer, of_x, gradient, x, options);
}

void softcap_backward(const View& of_x, const ConstView& gradient, const ConstView& x, double cap) {
  solve(softcap_gradient_problem(Device::cpu(), of_x, gradient, x, cap));
}

void softmax_backward(const View& of_x, const ConstView& gradient, const ConstView& y) {
  solve(softmax_gradient_problem(Device::cpu(), RowGradientProblem::Formula::kSoftmax, of_x,
                                 gradient, y));
}

void log_softmax_backward(const View& of_x, const ConstView& gradient, const ConstView& y) {
  solve(softmax_gradient_problem(Device::cpu(), RowGradientProblem::Formula::kLogSoftmax, of_x,
                                 gradient, y));
}

void logprobs_backward(const View& of_logits, const ScoreGradients& gradients,
                       const ConstView& logits, const IndexView& tokens, std::int64_t first_token,
                       const LogprobOptions& options) {
  solve(score_gradient_problem(Device::cpu(), of_logits, gradients, logits, tokens, first_token,
                               options));
}

void embedding_backward(const View& of_weight, const ConstView& gradient,
                        const IndexView& sorted_tokens, const IndexView& order) {
  const auto p =
      embedding_gradient_problem(Device::cpu(), of_weight, gradient, sorted_tokens, order);
  clear(of_weight);
  const FloatEnvironment environment;
  for (std::int64_t start = 0; p && start < p->rows; ++start) {
    const std::int64_t token = p->sorted_tokens.at(start);
    for (std::int64_t column = 0; p->starts_run(start) && column < p->width; ++column) {
      float total = 0.0F;
      for (std::int64_t i = start; i < p->rows && p->sorted_tokens.at(i) == token; ++i) {
        total +=
            load_float(gradient.data, gradient.dtype, p->offset(i) + column * p->gradient.stride);
      }
      store_float(of_weight.data, of_weight.dtype, token * p->width + column, total);
    }
  }
}

void attention_backward(const AttentionGradients& out, const ConstView& gradient,
                        const AttentionPass& forward, const AttentionOptions& options) {
  const auto problem = attention_gradient_problem(Device::cpu(), out, gradient, forward, options);
  clear(out.of_k);
  clear(out.of_v);
  const FloatEnvironment environment;
  for (int index = 0; problem && index < problem->forward.sequences(); ++index) {
    const AttentionProblem& p = problem->forward;
    for (int head = 0; head < p.kv_heads; ++head) {
      with_half(p.dtype,
                [&]<class T>(T) { attend_backward<T>(*problem, p.sequence(index), head); });
    }
  }
}

}  // namespace samebits::scalar
