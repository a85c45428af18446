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

#include "cpu/slabs_inl.h"

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

using arith::kTileKeys;

constexpr int kBlockRows = 128;
static_assert(kBlockRows <= kDepth && kTileKeys == kTileColumns);

template <class T>
class HeadGradients {
 public:
  void compute(const AttentionGradientProblem& problem, const Sequence& s, int head) {
    p_ = &problem.forward;
    const std::vector<Row> rows = ordered_rows<T>(problem, s, head);
    std::vector<Totals> of_q(rows.size());
    for (first_key_ = 0; first_key_ < s.keys; first_key_ += kTileKeys) {
      read_keys(s, head);
      for (std::size_t first = 0; first < rows.size(); first += kBlockRows) {
        const auto count = std::min<std::size_t>(kBlockRows, rows.size() - first);
        add_block(std::span(rows).subspan(first, count), &of_q[first]);
      }
      for (int key = 0; key < keys_; ++key) {
        T* const to[] = {p_->key<T>(problem.of_k, s, head, first_key_ + key),
                         p_->key<T>(problem.of_v, s, head, first_key_ + key)};
        add_gradients(*p_, to, [&](std::size_t of, int i) { return at(of_keys_[of], key, i); });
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
    keys_ = std::min(kTileKeys, s.keys - first_key_);
    first_spoiled_ = keys_;
    for (int key = 0; key < keys_; ++key) {
      const T* k = p_->key<T>(p_->k, s, head, first_key_ + key);
      const T* v = p_->key<T>(p_->v, s, head, first_key_ + key);
      for (int i = 0; i < p_->head_size; ++i) {
        k_[key][i] = k[i * p_->k.stride];
        v_[key][i] = v[i * p_->v.stride];
        const bool is_finite = arith::is_finite(k_[key][i]);
        finite_k_[key][i] = is_finite ? k_[key][i] : T{};
        if (!is_finite) first_spoiled_ = std::min(first_spoiled_, key);
      }
    }
    for (TileValues& totals : of_keys_) clear(totals, keys_);
  }

  int seen_by(const Row& row) const { return std::clamp(row.seen - first_key_, 0, keys_); }

  void add_block(std::span<const Row> block, Totals* of_q) {
    int keys = 0;
    for (const Row& row : block) keys = std::max(keys, seen_by(row));
    if (keys == 0) return;
    const auto rows = static_cast<int>(block.size());
    const int size = p_->head_size;
    clear(scores_, rows);
    clear(of_weights_, rows);
    multiply(scores_, {block[0].q, kPitch, 1, rows}, {k_[0], kLargestHead, 1, keys}, size);
    multiply(of_weights_, {block[0].gradient, kPitch, 1, rows}, {v_[0], kLargestHead, 1, keys},
             size);
    for (int row = 0; row < rows; ++row) weigh(row, block[row]);
    multiply(of_keys_[0], {of_scores_[0], 1, kTileKeys, keys}, {block[0].q, 1, kPitch, size}, rows);
    multiply(of_keys_[1], {weights_[0], 1, kTileKeys, keys}, {block[0].gradient, 1, kPitch, size},
             rows);

    TileValues& totals = scores_;
    for (int row = 0; row < rows; ++row) {
      if (seen_by(block[row]) > first_spoiled_) of_q[row][0] = NAN;
      for (int i = 0; i < size; ++i) at(totals, row, i) = of_q[row][i];
    }
    multiply(totals, {of_scores_[0], kTileKeys, 1, rows}, {finite_k_[0], 1, kLargestHead, size},
             keys);
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < size; ++i) of_q[row][i] = at(totals, row, i);
    }
  }

  HWY_NOINLINE void multiply(TileValues& totals, const Slab<T>& x, const Slab<T>& w, int depth) {
    multiplier_.advance<T>(totals, x, w, depth);
  }

  void weigh(int index, const Row& row) {
    const float rate = p_->rate;
    const float offset = row.offset;
    const float mean = row.mean;
    for (int first = 0; first < kTileKeys; first += kPanelColumns) {
      const float* scores = &at(scores_, index, first);
      const float* of_weights = &at(of_weights_, index, first);
      for (int i = 0; i < kPanelColumns; ++i) {
        const float weight = arith::attention_power(scores[i], rate, offset);
        weights_[index][first + i] = arith::narrow<T>(weight);
        of_scores_[index][first + i] =
            arith::narrow<T>(arith::score_gradient(weight, of_weights[i], mean));
      }
    }
    std::fill(weights_[index] + seen_by(row), weights_[index] + kTileKeys, T{});
    std::fill(of_scores_[index] + seen_by(row), of_scores_[index] + kTileKeys, T{});
  }

  const AttentionProblem* p_;
  int first_key_;
  int keys_;
  int first_spoiled_;
  SlabMultiplier multiplier_;
  alignas(64) TileValues scores_;
  alignas(64) TileValues of_weights_;
  alignas(64) TileValues of_keys_[2];  // the chains of k's gradients, and of v's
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
