// Attention and RoPE in plain loops. Each query goes through only the keys that it sees.
#include <algorithm>
#include <vector>

#include "arith/attention.h"
#include "arith/chain.h"
#include "arith/rotation.h"
#include "arith/tree.h"
#include "core/dispatch.h"
#include "core/float_environment.h"
#include "ops/problems.h"
#include "samebits/scalar.h"

namespace samebits::scalar {
namespace {

template <class T>
class Query {
 public:
  Query(const AttentionProblem& p, const Sequence& sequence, int kv_head, int row)
      : p_(p), sequence_(sequence), kv_head_(kv_head), row_(row) {}

  void compute() const {
    const KeySpan keys = p_.span(sequence_, p_.seen(sequence_, row_ / p_.group));
    arith::Weights total;
    std::vector<float> totals(p_.head_size);
    for (int first = 0; first < keys.end; first += arith::kSegmentKeys) {
      if (keys.within(first, arith::kSegmentKeys).size() == 0) continue;
      Segment segment{.values = std::vector<float>(p_.head_size)};
      for (int key = first; key < first + arith::kSegmentKeys; key += arith::kTileKeys) {
        const KeySpan seen = keys.within(key, arith::kTileKeys);
        if (seen.size() > 0) add_tile(segment, key, seen);
      }
      const float sum = arith::tree(segment.sums, arith::kWeightSums, arith::Plus{});
      const arith::SegmentMerge merge(total, {segment.top, sum}, p_.rate);
      std::ranges::transform(totals, segment.values, totals.begin(), merge);
    }
    const arith::AttentionResult result = p_.result(total, keys.end, p_.head_of(kv_head_, row_));
    T* out = p_.query<T>(p_.out, sequence_, kv_head_, row_);
    for (int i = 0; i < p_.head_size; ++i) {
      out[i * p_.out.stride] = arith::narrow<T>(result(totals[i]));
    }
    if (p_.lse == nullptr) return;
    p_.lse[p_.query_number(sequence_, kv_head_, row_)] = result.log_sum_exp();
  }

 private:
  struct Segment {
    float top = -INFINITY;
    float sums[arith::kWeightSums] = {};
    std::vector<float> values;
  };

  void add_tile(Segment& segment, int first, KeySpan seen) const {
    const T* q = p_.query<const T>(p_.q, sequence_, kv_head_, row_);
    const float before = segment.top;
    float scores[arith::kTileKeys];
    for (int i = seen.first; i < seen.end; ++i) {
      const T* k = p_.key<T>(p_.k, sequence_, kv_head_, first + i);
      scores[i] = p_.score(arith::chain<T>(0.0F, q, p_.q.stride, k, p_.k.stride, p_.head_size));
      segment.top = arith::top_score(segment.top, scores[i]);
    }
    const float rescale = arith::attention_weight(before, segment.top, p_.rate);
    for (float& sum : segment.sums) sum *= rescale;
    T weights[arith::kTileKeys] = {};
    const T* vectors[arith::kTileKeys];
    for (int i = seen.first; i < seen.end; ++i) {
      const float weight = arith::attention_weight(scores[i], segment.top, p_.rate);
      segment.sums[i % arith::kWeightSums] += weight;
      weights[i] = arith::narrow<T>(weight);
      vectors[i] = p_.key<T>(p_.v, sequence_, kv_head_, first + i);
    }
    for (int column = 0; column < p_.head_size; ++column) {
      T values[arith::kTileKeys] = {};
      for (int i = seen.first; i < seen.end; ++i) values[i] = vectors[i][column * p_.v.stride];
      float& total = segment.values[column];
      total = arith::chain<T>(total * rescale, weights, 1, values, 1, seen.end);
    }
  }

  const AttentionProblem& p_;
  Sequence sequence_;
  int kv_head_;
  int row_;
};

void attend(const std::optional<AttentionProblem>& problem) {
  const FloatEnvironment environment;
  for (int index = 0; problem && index < problem->sequences(); ++index) {
    const Sequence sequence = problem->sequence(index);
    for (int i = 0; i < sequence.queries * problem->heads(); ++i) {
      with_half(problem->dtype, [&]<class T>(T) {
        Query<T>(*problem, sequence, i % problem->kv_heads, i / problem->kv_heads).compute();
      });
    }
  }
}

template <class T>
void rotate(const RopeProblem& p, const RopeProblem::Operand& of) {
  for (std::int64_t i = 0; i < p.batch * p.tokens * of.heads; ++i) {
    const std::int64_t row = i / of.heads / p.tokens;
    const std::int64_t token = i / of.heads % p.tokens;
    const T* from = of.x.at<const T>(row, token, i % of.heads);
    T* to = of.out.at<T>(row, token, i % of.heads);
    for (std::int64_t pair = 0; pair < p.pairs; ++pair) {
      const arith::Rotation rotation(p.positions.at(row, token),
                                     p.frequencies[pair * p.frequency_stride], p.factor);
      const float x = arith::widen(from[pair * of.x.stride]);
      const float y = arith::widen(from[(pair + p.pairs) * of.x.stride]);
      to[pair * of.out.stride] = arith::narrow<T>(rotation.first(x, y));
      to[(pair + p.pairs) * of.out.stride] = arith::narrow<T>(rotation.second(x, y));
    }
    for (std::int64_t j = 2 * p.pairs; j < p.dim; ++j)
      to[j * of.out.stride] = from[j * of.x.stride];
  }
}

}  // namespace

void attention(const View& out, const ConstView& q, const ConstView& k, const ConstView& v,
               const AttentionOptions& options) {
  attend(attention_problem(Device::cpu(), out, std::nullopt, q, k, v, options));
}

void attention(const View& out, const View& lse, const ConstView& q, const ConstView& k,
               const ConstView& v, const AttentionOptions& options) {
  attend(attention_problem(Device::cpu(), out, lse, q, k, v, options));
}

void rope(const View& q_out, const View& k_out, const ConstView& q, const ConstView& k,
          const IndexView& positions, const ConstView& frequencies, const RopeOptions& options) {
  const auto problem =
      rope_problem(Device::cpu(), q_out, k_out, q, k, positions, frequencies, options);
  if (!problem) return;
  const FloatEnvironment environment;
  with_float(problem->dtype, [&]<class T>(T) {
    rotate<T>(*problem, problem->q);
    rotate<T>(*problem, problem->k);
  });
}

}  // namespace samebits::scalar
