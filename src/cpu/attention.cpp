// Attention on the CPU. A task is a block of the queries that share a head of keys, walked over all
// the keys that they see. Both products are the matmul's SIMD chains.
#include "cpu/targets.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "arith/attention.h"
#include "arith/tree.h"
#include "core/dispatch.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "cpu/heads_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

using arith::kTileKeys;
using arith::kWeightSums;

constexpr int kBlockRows = 64;

struct Block {
  Sequence sequence;
  int head;
  int first_row;
};

// One query's way through the keys.
struct Query {
  KeySpan keys;
  float top;  // of the segment so far
  float sums[kWeightSums];
  arith::Weights total;
  float totals[kLargestHead];
};

template <class T>
class BlockAttention {
 public:
  void compute(const AttentionProblem& problem, const Block& block) {
    p_ = &problem;
    block_ = block;
    rows_ = std::min(kBlockRows, block.sequence.queries * problem.group - block.first_row);
    const KeySpan keys = read_queries();
    for (int segment = keys.first & -arith::kSegmentKeys; segment < keys.end;
         segment += arith::kSegmentKeys) {
      start_segment();
      for (int key = segment; key < segment + arith::kSegmentKeys; key += kTileKeys) {
        const KeySpan present = keys.within(key, kTileKeys);
        if (present.size() > 0) add_tile(key, present);
      }
      merge_segment();
    }
    store();
  }

 private:
  void copy_vector(T* HWY_RESTRICT to, const T* HWY_RESTRICT from, std::int64_t stride) const {
    if (stride == 1) {
      std::copy_n(from, p_->head_size, to);
    } else {
      for (int i = 0; i < p_->head_size; ++i) to[i] = from[i * stride];
    }
  }

  // Returns a span that has all their keys.
  KeySpan read_queries() {
    KeySpan all{block_.sequence.keys, 0};
    for (int row = 0; row < rows_; ++row) {
      const int index = block_.first_row + row;
      const KeySpan keys = p_->span(block_.sequence, p_->seen(block_.sequence, index / p_->group));
      queries_[row] = {};
      queries_[row].keys = keys;
      all = {std::min(all.first, keys.first), std::max(all.end, keys.end)};
      copy_vector(q_[row], p_->query<const T>(p_->q, block_.sequence, block_.head, index),
                  p_->q.stride);
    }
    return all;
  }

  void read_tile(const Heads<const void>& of, int first, KeySpan present) {
    for (int i = 0; i < present.first; ++i) std::fill_n(tile_[i], p_->head_size, T{});
    for (int i = present.first; i < present.end; ++i) {
      copy_vector(tile_[i], p_->key<T>(of, block_.sequence, block_.head, first + i), of.stride);
    }
  }

  void start_segment() {
    values_.clear(rows_, p_->head_size);
    for (int row = 0; row < rows_; ++row) {
      queries_[row].top = -INFINITY;
      std::ranges::fill(queries_[row].sums, 0.0F);
    }
  }

  void add_tile(int first, KeySpan present) {
    const Vectors<T> tile{tile_[0], kLargestHead, present.end};
    read_tile(p_->k, first, present);
    multiplier_.dot_products(scores_, {q_[0], kLargestHead, rows_}, tile, p_->head_size);
    KeySpan seen_by_all = present;
    for (int row = 0; row < rows_; ++row) {
      const KeySpan seen = queries_[row].keys.within(first, present.end);
      weigh(row, seen);
      seen_by_all = {std::max(seen_by_all.first, seen.first), std::min(seen_by_all.end, seen.end)};
    }
    read_tile(p_->v, first, present);
    for (int key = present.first; key < present.end; ++key) {
      if (!seen_by_all.has(key)) set_aside_non_finite(first + key, tile_[key]);
    }
    multiplier_.add_weighted(values_, {weights_[0], kTileKeys, 1, rows_}, tile, p_->head_size);
  }

  // From a row's scores to its weights, with what it has summed so far brought to their scale.
  void weigh(int row, KeySpan seen) {
    Query& query = queries_[row];
    float scores[kTileKeys];
    for (int key = 0; key < kTileKeys; key += kPanelColumns) {
      std::copy_n(&at(scores_, row, key), kPanelColumns, scores + key);
    }
    if (const float scale_over_cap = p_->scale_over_cap; p_->has_cap()) {
      for (float& score : scores) score = arith::capped_score(score, scale_over_cap);
    }
    std::fill_n(scores, seen.first, -INFINITY);
    std::fill(scores + seen.end, scores + kTileKeys, -INFINITY);
    float tops[kLanes];
    std::ranges::fill(tops, query.top);
    for (int key = 0; key < kTileKeys; key += kLanes) {
      for (int i = 0; i < kLanes; ++i) tops[i] = arith::top_score(tops[i], scores[key + i]);
    }
    const float top =
        arith::tree(tops, kLanes, [](float a, float b) { return arith::top_score(a, b); });
    const float rate = p_->rate;
    const float rescale = arith::attention_weight(query.top, top, rate);
    query.top = top;

    for (float& score : scores) score = arith::attention_weight(score, top, rate);
    for (int key = 0; key < kTileKeys; ++key) weights_[row][key] = arith::narrow<T>(scores[key]);
    for (float& sum : query.sums) sum *= rescale;
    for (int key = 0; key < kTileKeys; key += kWeightSums) {
      for (int i = 0; i < kWeightSums; ++i) query.sums[i] += scores[key + i];
    }
    for (int column = 0; column < p_->head_size; column += kPanelColumns) {
      float* values = &values_.at(row, column);
      for (int i = 0; i < kPanelColumns; ++i) values[i] *= rescale;
    }
  }

  // A weight of 0 would not keep an infinity or a NaN from the queries that do not see this key.
  void set_aside_non_finite(int key, T* vector) {
    for (int i = 0; i < p_->head_size; ++i) {
      if (arith::is_finite(vector[i])) continue;
      vector[i] = T{};
      for (int row = 0; row < rows_; ++row) {
        if (queries_[row].keys.has(key)) values_.at(row, i) = NAN;
      }
    }
  }

  void merge_segment() {
    for (int row = 0; row < rows_; ++row) {
      Query& query = queries_[row];
      const float sum = arith::tree(query.sums, kWeightSums, arith::Plus{});
      const arith::SegmentMerge merge(query.total, {query.top, sum}, p_->rate);
      for (int column = 0; column < p_->head_size; column += kPanelColumns) {
        float* HWY_RESTRICT totals = query.totals + column;
        const float* values = &values_.at(row, column);
        for (int i = 0; i < kPanelColumns; ++i) totals[i] = merge(totals[i], values[i]);
      }
    }
  }

  void store() const {
    for (int row = 0; row < rows_; ++row) {
      const Query& query = queries_[row];
      const arith::AttentionResult result =
          p_->result(query.total, query.keys.end, p_->head_of(block_.head, block_.first_row + row));
      T* out = p_->query<T>(p_->out, block_.sequence, block_.head, block_.first_row + row);
      for (int i = 0; i < p_->head_size; ++i) {
        out[i * p_->out.stride] = arith::narrow<T>(result(query.totals[i]));
      }
      if (p_->lse == nullptr) continue;
      p_->lse[p_->query_number(block_.sequence, block_.head, block_.first_row + row)] =
          result.log_sum_exp();
    }
  }

  const AttentionProblem* p_;
  Block block_;
  int rows_;
  HeadMultiplier<T> multiplier_;
  alignas(64) TileValues scores_;
  HeadValues values_;  // the segment's weighted sums
  alignas(64) T q_[kBlockRows][kLargestHead];
  alignas(64) T tile_[kTileKeys][kLargestHead];  // of k, and then of v
  alignas(64) T weights_[kBlockRows][kTileKeys];
  Query queries_[kBlockRows];
};

template <class T>
void compute_block(const AttentionProblem& problem, const Block& block) {
  thread_local const auto attention = std::make_unique_for_overwrite<BlockAttention<T>>();
  attention->compute(problem, block);
}

}  // namespace

void run_attention(const AttentionProblem& problem) {
  std::vector<Block> blocks;
  for (int index = 0; index < problem.sequences(); ++index) {
    const Sequence sequence = problem.sequence(index);
    // The last queries see the most keys, so they go first.
    for (int block = ceil_div(sequence.queries * problem.group, kBlockRows); block-- > 0;) {
      for (int head = 0; head < problem.kv_heads; ++head) {
        blocks.push_back({sequence, head, block * kBlockRows});
      }
    }
  }
  const auto compute = with_half(problem.dtype, []<class T>(T) { return &compute_block<T>; });
  parallel_for(std::ssize(blocks), [&](std::int64_t task) { compute(problem, blocks[task]); });
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {

HWY_EXPORT(run_attention);

void attention(const AttentionProblem& problem) { HWY_DYNAMIC_DISPATCH(run_attention)(problem); }

}  // namespace samebits::cpu
#endif
