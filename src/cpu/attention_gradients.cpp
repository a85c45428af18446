// Attention's backward pass on the CPU. A task takes one head of a sequence's keys a tile at a
// time, and walks its queries past each tile. All five products are the matmul's SIMD chains.
#include "cpu/targets.h"

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <vector>

#include "core/dispatch.h"
#include "core/ordered_rows.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention_gradients.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "cpu/heads_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

using arith::kTileKeys;

constexpr int kBlockRows = 128;
static_assert(kBlockRows <= kDepth);

template <class T>
class HeadGradients {
 public:
  void compute(const AttentionGradientProblem& problem, const Sequence& s, int head) {
    p_ = &problem.forward;
    const std::vector<Row> rows = ordered_rows<T>(problem, s, head);
    std::vector<Totals> of_q(rows.size());
    for (first_key_ = s.first_key & -kTileKeys; first_key_ < s.keys; first_key_ += kTileKeys) {
      read_keys(s, head);
      for (std::size_t first = 0; first < rows.size(); first += kBlockRows) {
        const auto count = std::min<std::size_t>(kBlockRows, rows.size() - first);
        add_block(std::span(rows).subspan(first, count), &of_q[first]);
      }
      for (int key = present_.first; key < present_.end; ++key) {
        T* const to[] = {p_->key<T>(problem.of_k, s, head, first_key_ + key),
                         p_->key<T>(problem.of_v, s, head, first_key_ + key)};
        add_gradients(*p_, to, [&](std::size_t of, int i) { return of_keys_[of].at(key, i); });
      }
    }
    for (std::size_t row = 0; row < rows.size(); ++row) {
      T* const to[] = {p_->query<T>(problem.of_q, s, head, rows[row].number)};
      std::fill_n(to[0], p_->head_size, T{});
      add_gradients(*p_, to, [&](std::size_t, int i) { return of_q[row][i]; });
    }
  }

 private:
  using Row = OrderedRow<T>;
  using Totals = std::array<float, kLargestHead>;
  static constexpr std::int64_t kPitch = sizeof(Row) / sizeof(T);

  // A score's gradient of 0 would not keep an infinity in k from the queries that do not see it.
  void read_keys(const Sequence& s, int head) {
    present_ = KeySpan{s.first_key, s.keys}.within(first_key_, kTileKeys);
    spoiled_.clear();
    for (int key = 0; key < present_.first; ++key) {
      for (auto* tile : {k_, finite_k_, v_}) std::fill_n(tile[key], p_->head_size, T{});
    }
    for (int key = present_.first; key < present_.end; ++key) {
      const T* k = p_->key<T>(p_->k, s, head, first_key_ + key);
      const T* v = p_->key<T>(p_->v, s, head, first_key_ + key);
      bool is_spoiled = false;
      for (int i = 0; i < p_->head_size; ++i) {
        k_[key][i] = k[i * p_->k.stride];
        v_[key][i] = v[i * p_->v.stride];
        const bool is_finite = arith::is_finite(k_[key][i]);
        finite_k_[key][i] = is_finite ? k_[key][i] : T{};
        is_spoiled |= !is_finite;
      }
      if (is_spoiled) spoiled_.push_back(first_key_ + key);
    }
    for (HeadValues& totals : of_keys_) totals.clear(present_.end, p_->head_size);
  }

  KeySpan seen_by(const Row& row) const { return row.keys.within(first_key_, present_.end); }

  void add_block(std::span<const Row> block, Totals* of_q) {
    int keys = 0;
    for (const Row& row : block) {
      if (seen_by(row).size() > 0) keys = std::max(keys, seen_by(row).end);
    }
    if (keys == 0) return;
    const auto rows = static_cast<int>(block.size());
    const int size = p_->head_size;
    const Vectors<T> q{block[0].q, kPitch, rows};
    const Vectors<T> gradient{block[0].gradient, kPitch, rows};
    multiplier_.dot_products(scores_, q, {k_[0], kLargestHead, keys}, size);
    multiplier_.dot_products(of_weights_, gradient, {v_[0], kLargestHead, keys}, size);
    for (int row = 0; row < rows; ++row) {
      p_->has_cap() ? weigh<true>(row, block[row]) : weigh<false>(row, block[row]);
    }
    multiplier_.add_weighted(of_keys_[0], {of_scores_[0], 1, kTileKeys, keys}, q, size);
    multiplier_.add_weighted(of_keys_[1], {weights_[0], 1, kTileKeys, keys}, gradient, size);

    for (int row = 0; row < rows; ++row) {
      const auto is_seen = [&](int key) { return block[row].keys.has(key); };
      if (std::ranges::any_of(spoiled_, is_seen)) of_q[row][0] = NAN;
      for (int i = 0; i < size; ++i) of_queries_.at(row, i) = of_q[row][i];
    }
    multiplier_.add_weighted(of_queries_, {of_scores_[0], kTileKeys, 1, rows},
                             {finite_k_[0], kLargestHead, keys}, size);
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < size; ++i) of_q[row][i] = of_queries_.at(row, i);
    }
  }

  template <bool kHasCap>
  void weigh(int index, const Row& row) {
    const float rate = p_->rate;
    const float scale_over_cap = p_->scale_over_cap;
    const float offset = row.offset;
    const float mean = row.mean;
    for (int first = 0; first < kTileKeys; first += kPanelColumns) {
      const float* scores = &at(scores_, index, first);
      const float* of_weights = &at(of_weights_, index, first);
      for (int i = 0; i < kPanelColumns; ++i) {
        const float score = kHasCap ? arith::capped_score(scores[i], scale_over_cap) : scores[i];
        const float weight = arith::attention_power(score, rate, offset);
        const float factor = kHasCap ? arith::weight_through_cap(weight, score) : weight;
        weights_[index][first + i] = arith::narrow<T>(weight);
        of_scores_[index][first + i] =
            arith::narrow<T>(arith::score_gradient(factor, of_weights[i], mean));
      }
    }
    const KeySpan seen = seen_by(row);
    for (T* values : {weights_[index], of_scores_[index]}) {
      std::fill_n(values, seen.first, T{});
      std::fill(values + seen.end, values + kTileKeys, T{});
    }
  }

  const AttentionProblem* p_;
  int first_key_;
  KeySpan present_;           // of the tile
  std::vector<int> spoiled_;  // its keys that are not finite
  HeadMultiplier<T> multiplier_;
  alignas(64) TileValues scores_;
  alignas(64) TileValues of_weights_;
  HeadValues of_queries_;
  HeadValues of_keys_[2];  // the chains of k's gradients, and of v's
  alignas(64) T k_[kTileKeys][kLargestHead];
  alignas(64) T finite_k_[kTileKeys][kLargestHead];
  alignas(64) T v_[kTileKeys][kLargestHead];
  alignas(64) T weights_[kBlockRows][kTileKeys];
  alignas(64) T of_scores_[kBlockRows][kTileKeys];
};

template <class T>
void compute_head(const AttentionGradientProblem& problem, int sequence, int head) {
  thread_local const auto gradients = std::make_unique_for_overwrite<HeadGradients<T>>();
  gradients->compute(problem, problem.forward.sequence(sequence), head);
}

}  // namespace

void run_attention_gradients(const AttentionGradientProblem& problem) {
  const AttentionProblem& p = problem.forward;
  const auto compute = with_half(p.dtype, []<class T>(T) { return &compute_head<T>; });
  // Sequences may share a page, so one task then takes them all in their order.
  const int each = p.is_paged ? p.sequences() : 1;
  parallel_for(std::int64_t{p.sequences() / each} * p.kv_heads, [&](std::int64_t task) {
    const auto first = static_cast<int>(task / p.kv_heads);
    for (int i = 0; i < each; ++i) compute(problem, first + i, static_cast<int>(task % p.kv_heads));
  });
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {

HWY_EXPORT(run_attention_gradients);

void attention_gradients(const AttentionGradientProblem& problem) {
  HWY_DYNAMIC_DISPATCH(run_attention_gradients)(problem);
}

}  // namespace samebits::cpu
#endif
