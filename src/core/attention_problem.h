#pragma once

#include <cstdint>
#include <type_traits>

#include "arith/attention_gradients.h"
#include "core/integer.h"
#include "core/operands.h"
#include "samebits/view.h"

namespace samebits {

inline constexpr int kLargestHead = 256;
inline constexpr int kHeadStep = 16;

// One row of the batch, as the indices describe it. If they are out of range it has no keys, and
// its queries give NaN.
//
// Its keys are numbered from the start of a segment, so those that a cache has dropped may have
// numbers too. Nothing before `first_key` is seen or read.
struct Sequence {
  int index;
  int first_query;  // of packed tokens; otherwise 0
  int queries;
  int first_slot;  // where key 0 is, or would be
  int first_key;
  int keys;  // one past the last
  bool is_valid;
};

// The keys [first, end).
struct KeySpan {
  int first;
  int end;

  SAMEBITS_HD bool has(int key) const { return key >= first && key < end; }
  // Those among the `count` from `start` on, numbered from there. If there are none it is {0, 0}.
  SAMEBITS_HD KeySpan within(int start, int count) const {
    const KeySpan own{greater(first - start, 0), lesser(end - start, count)};
    return own.first < own.end ? own : KeySpan{};
  }
  SAMEBITS_HD bool covers(KeySpan other) const { return first <= other.first && other.end <= end; }
  SAMEBITS_HD int size() const { return end - first; }
};

struct KeyPlace {
  std::int64_t page;  // 0 without a table
  int slot;
};

// The arguments have been checked but for the indices' values, and there is at least one query.
// Every count, and the queries times the heads, is at most kLargestCount.
struct AttentionProblem {
  static constexpr std::int64_t kLargestCount = 1 << 30;
  static constexpr int kNoWindow = kLargestCount + arith::kSegmentKeys;

  DType dtype = DType::kBFloat16;
  int head_size = 0;
  int kv_heads = 0;
  int group = 0;  // the query heads that share one of those
  int batch = 0;
  int queries = 0;  // of each row, or if they are packed of all
  int slots = 0;    // likewise
  bool causal = true;
  int window = kNoWindow;
  float rate = 0.0F;             // see arith::attention_weight
  float scale_over_cap = 0.0F;   // see arith::capped_score; 0 without a cap
  const float* sinks = nullptr;  // for each head of queries
  Heads<const void> q;
  Heads<const void> k;
  Heads<const void> v;
  Heads<void> out;
  float* lse = nullptr;  // by query_number, if it is wanted
  Indices key_start;
  Indices key_end;
  Indices keys_dropped;
  Indices query_offsets;
  Indices key_offsets;
  Indices keys_seen;  // with a row stride of 0 if the queries are packed
  Indices table;      // of pages; a key_order is one whose pages hold a key each
  bool is_paged = false;
  int page_size = 1;
  int pages = 0;

  SAMEBITS_HD int heads() const { return kv_heads * group; }
  SAMEBITS_HD bool is_packed() const { return query_offsets.exists(); }
  SAMEBITS_HD bool has_window() const { return window != kNoWindow; }
  SAMEBITS_HD bool has_cap() const { return scale_over_cap != 0.0F; }
  // What a gradient of scores is multiplied by, to be one of q or k.
  SAMEBITS_HD float scale() const {
    return arith::scale_of_rate(rate) * (has_cap() ? scale_over_cap : 1.0F);
  }
  // No sequence's `keys` is greater.
  SAMEBITS_HD int most_keys() const {
    return slots + (keys_dropped.exists() ? arith::kSegmentKeys - 1 : 0);
  }
  // The packed tokens that are left over make one more, which has no keys.
  SAMEBITS_HD int sequences() const { return is_packed() ? batch + 1 : batch; }
  // These count the queries of all sequences.
  SAMEBITS_HD int tokens() const { return (is_packed() ? 1 : batch) * queries; }
  SAMEBITS_HD int first_token(const Sequence& s) const {
    return is_packed() ? s.first_query : s.index * queries;
  }

  // For packed queries, and an index of at most sequences().
  SAMEBITS_HD int first_query_of(int index) const {
    if (index == 0 || index > batch) return index == 0 ? 0 : queries;
    return static_cast<int>(lesser(greater(query_offsets.at(index), 0), queries));
  }

  SAMEBITS_HD Sequence sequence(int index) const {
    Sequence s{index, 0, queries, 0, 0, 0, true};
    if (is_packed()) {
      s.first_query = first_query_of(index);
      const int end = first_query_of(index + 1);
      s.queries = greater(end - s.first_query, 0);
      s.is_valid = query_offsets.at(index) == s.first_query;
      if (index == batch) return s;
      s.is_valid &= query_offsets.at(index + 1) == end && end >= s.first_query;
    }
    std::int64_t base = 0;
    std::int64_t room = slots;
    if (key_offsets.exists()) {
      const std::int64_t first = key_offsets.at(index);
      const std::int64_t next = key_offsets.at(index + 1);
      base = table.exists() ? 0 : first;
      s.is_valid &= first >= 0 && next >= first && next - first <= slots - base;
      room = s.is_valid ? next - first : 0;
    }
    const std::int64_t start = key_start.exists() ? key_start.at(index) : 0;
    const std::int64_t end = key_end.exists() ? key_end.at(index) : room;
    const std::int64_t dropped = keys_dropped.exists() ? keys_dropped.at(index) : 0;
    s.is_valid &= start >= 0 && start <= end && end <= room && dropped >= 0;
    if (!s.is_valid || start == end) return s;
    s.first_key = static_cast<int>(dropped) & (arith::kSegmentKeys - 1);
    s.first_slot = static_cast<int>(base + start) - s.first_key;
    s.keys = static_cast<int>(end - start) + s.first_key;
    if (!keys_seen.exists()) s.first_key = span(s, greater(s.keys - s.queries + 1, 0)).first;
    return s;
  }

  // One past the last key that a query sees; 0 if it sees none, or -1 if an index is out of range.
  SAMEBITS_HD int seen(const Sequence& s, int query) const {
    if (!s.is_valid) return -1;
    if (!keys_seen.exists()) {
      const int end = causal ? s.keys - (s.queries - 1 - query) : s.keys;
      return end > s.first_key ? end : 0;
    }
    const std::int64_t count = keys_seen.at(s.index, s.first_query + query);
    if (count < 0 || count > s.keys - s.first_key) return -1;
    return count == 0 ? 0 : s.first_key + static_cast<int>(count);
  }

  // The keys of a query that has `seen` that far. Both ends rise with it.
  SAMEBITS_HD KeySpan span(const Sequence& s, int seen) const {
    return {greater(seen - window, s.first_key), seen};
  }

  SAMEBITS_HD float score(float product) const {
    return has_cap() ? arith::capped_score(product, scale_over_cap) : product;
  }

  SAMEBITS_HD arith::AttentionResult result(const arith::Weights& total, int seen, int head) const {
    return {total, seen, rate, sinks == nullptr ? nullptr : sinks + head};
  }

  SAMEBITS_HD KeyPlace place_of(const Sequence& s, int key) const {
    const int slot = s.first_slot + key;
    if (!table.exists()) return {0, slot};
    return {table.at(s.index, slot / page_size), slot % page_size};
  }

  // The vector of k or v for one of the sequence's keys, or null if its page is out of range.
  template <class T, class Void>
  SAMEBITS_HD auto* key(const Heads<Void>& of, const Sequence& s, int head, int number) const {
    using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
    const KeyPlace place = place_of(s, number);
    if (table.exists() && (place.page < 0 || place.page >= pages)) {
      return static_cast<Element*>(nullptr);
    }
    return of.template at<Element>(s.index, place.slot, head) + place.page * of.page_stride;
  }

  // The queries that share a head of keys are the rows of one matrix: a token's heads lie side by
  // side. This is the vector of q or out for one of those rows.
  template <class T, class Void>
  SAMEBITS_HD T* query(const Heads<Void>& of, const Sequence& s, int kv_head, int row) const {
    return of.template at<T>(s.index, s.first_query + row / group, head_of(kv_head, row));
  }

  SAMEBITS_HD int head_of(int kv_head, int row) const { return kv_head * group + row % group; }

  // The same, for a token that is counted over all sequences.
  template <class T, class Void>
  SAMEBITS_HD T* of_token(const Heads<Void>& of, int token, int head) const {
    return of.template at<T>(token / queries, token % queries, head);
  }

  // Its place in a contiguous [tokens(), heads()].
  SAMEBITS_HD int query_number(const Sequence& s, int kv_head, int row) const {
    return (first_token(s) + row / group) * heads() + head_of(kv_head, row);
  }
};

// The gradients fill their memory without gaps, and each of their vectors is contiguous and aligned
// to 16 bytes. Those of k and v are zero to start with.
struct AttentionGradientProblem {
  AttentionProblem forward;  // whose `out` and `lse` are read
  Heads<const void> gradient;
  Heads<void> of_q;
  Heads<void> of_k;
  Heads<void> of_v;
  // Both are by query_number, and may be null.
  const float* lse_gradient;
  float* of_sinks;

  // Of the query with that number, whose arith::mean_terms have this `tree`.
  SAMEBITS_HD float mean(int number, float tree) const {
    return lse_gradient == nullptr ? tree : tree - lse_gradient[number];
  }

  // The log_sum_exp of a query that sees no key is its sink.
  SAMEBITS_HD void store_sink_term(int number, int seen, float mean) const {
    if (of_sinks == nullptr) return;
    const float sink = forward.sinks[number % forward.heads()];
    const float offset = arith::offset_of(forward.lse[number]);
    of_sinks[number] = seen != 0 ? arith::sink_gradient(sink, offset, mean)
                                 : arith::narrow<float>(0.0F - this->mean(number, 0.0F));
  }
};

}  // namespace samebits
