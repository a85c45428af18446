#pragma once

#include <cstdint>
#include <type_traits>

#include "core/integer.h"
#include "core/operands.h"
#include "samebits/view.h"

namespace samebits {

inline constexpr int kLargestHead = 128;

// One row of the batch, as the indices describe it. If they are out of range it has no keys, and
// its queries give NaN.
struct Sequence {
  int index;
  int first_query;  // of packed tokens; otherwise 0
  int queries;
  int first_slot;
  int keys;
  bool is_valid;
};

struct KeyPlace {
  std::int64_t page;  // 0 without a table
  int slot;
};

// The arguments have been checked but for the indices' values, and there is at least one query.
// Every count, and the queries times the heads, is at most kLargestCount.
struct AttentionProblem {
  static constexpr std::int64_t kLargestCount = 1 << 30;

  DType dtype = DType::kBFloat16;
  int head_size = 0;
  int kv_heads = 0;
  int group = 0;  // the query heads that share one of those
  int batch = 0;
  int queries = 0;  // of each row, or if they are packed of all
  int slots = 0;    // likewise
  bool causal = true;
  float rate = 0.0F;  // see arith::attention_weight
  Heads<const void> q;
  Heads<const void> k;
  Heads<const void> v;
  Heads<void> out;
  float* lse = nullptr;  // by query_number, if it is wanted
  Indices key_start;
  Indices key_end;
  Indices query_offsets;
  Indices key_offsets;
  Indices keys_seen;  // with a row stride of 0 if the queries are packed
  Indices table;      // of pages; a key_order is one whose pages hold a key each
  bool is_paged = false;
  int page_size = 1;
  int pages = 0;

  SAMEBITS_HD int heads() const { return kv_heads * group; }
  SAMEBITS_HD bool is_packed() const { return query_offsets.exists(); }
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
    Sequence s{index, 0, queries, 0, 0, true};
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
    s.is_valid &= start >= 0 && start <= end && end <= room;
    if (s.is_valid) {
      s.first_slot = static_cast<int>(base + start);
      s.keys = static_cast<int>(end - start);
    }
    return s;
  }

  // How many of the sequence's first keys a query sees, or -1 if an index is out of range.
  SAMEBITS_HD int seen(const Sequence& s, int query) const {
    if (!s.is_valid) return -1;
    if (!keys_seen.exists()) return causal ? greater(s.keys - (s.queries - 1 - query), 0) : s.keys;
    const std::int64_t count = keys_seen.at(s.index, s.first_query + query);
    return count >= 0 && count <= s.keys ? static_cast<int>(count) : -1;
  }

  SAMEBITS_HD KeyPlace place_of(const Sequence& s, int key) const {
    const int slot = s.first_slot + key;
    if (!table.exists()) return {0, slot};
    return {table.at(s.index, slot / page_size), slot % page_size};
  }

  // The vector of k or v for one of the sequence's keys, or null if its page is out of range.
  template <class T, class Void>
  SAMEBITS_HD auto* key(const Heads<Void>& of, const Sequence& s, int head, KeyPlace place) const {
    using Element = std::conditional_t<std::is_const_v<Void>, const T, T>;
    if (table.exists() && (place.page < 0 || place.page >= pages)) {
      return static_cast<Element*>(nullptr);
    }
    return of.template at<Element>(s.index, place.slot, head) + place.page * of.page_stride;
  }
  template <class T, class Void>
  SAMEBITS_HD auto* key(const Heads<Void>& of, const Sequence& s, int head, int number) const {
    return key<T>(of, s, head, place_of(s, number));
  }

  // The queries that share a head of keys are the rows of one matrix: a token's heads lie side by
  // side. This is the vector of q or out for one of those rows.
  template <class T, class Void>
  SAMEBITS_HD T* query(const Heads<Void>& of, const Sequence& s, int kv_head, int row) const {
    return of.template at<T>(s.index, s.first_query + row / group, kv_head * group + row % group);
  }

  // The same, for a token that is counted over all sequences.
  template <class T, class Void>
  SAMEBITS_HD T* of_token(const Heads<Void>& of, int token, int head) const {
    return of.template at<T>(token / queries, token % queries, head);
  }

  // Its place in a contiguous [tokens(), heads()].
  SAMEBITS_HD int query_number(const Sequence& s, int kv_head, int row) const {
    return (first_token(s) + row / group) * heads() + kv_head * group + row % group;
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
};

}  // namespace samebits
