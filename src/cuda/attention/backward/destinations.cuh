// Where gradients go, and in what turn if their page is shared.
#pragma once

#include "cuda/attention/backward/work_item.cuh"

namespace samebits::gpu::attention::backward {

// A tile of queries or of keys is two matrices: q and the result's gradient, or k and v.
inline constexpr int kMatrices = 2;

// Where a held row's gradients go.
struct Destination {
  void* of[kMatrices];  // null for a row that has none
  int* turns;           // null unless its page is shared
  int turn;             // how many matrices are added before its own
};

// Counts the uses of a key's slot that come before this one.
SAMEBITS_DEVICE void find_turn(Destination& to, const Work& work, const Sequence& s, int head,
                               int key) {
  const AttentionProblem& p = work.problem.forward;
  const PageUses& uses = work.scratch.uses;
  const int width = work.table_width();
  const int column = (s.first_slot + key) / p.page_size;
  const int within = (s.first_slot + key) % p.page_size;
  const std::int64_t page = p.table.at(s.index, column);
  for (int use = uses.first[page]; use != 0; use = uses.next[use - 1]) {
    const int entry = use - 1;
    if (entry == s.index * width + column) continue;
    const Sequence other = p.sequence(entry / width);
    const int others_key = entry % width * p.page_size + within - other.first_slot;
    if (others_key < other.first_key || others_key >= other.keys) continue;
    to.turns = uses.turns + (page * p.page_size + within) * p.kv_heads + head;
    if (entry < s.index * width + column) to.turn += kMatrices;
  }
}

// Of one of the rows from the item's `first_held` on.
template <class T, Side kSide>
SAMEBITS_DEVICE Destination destination(const Work& work, const WorkItem& item, int held) {
  const AttentionProblem& p = work.problem.forward;
  const int index = item.first_held + held;
  if (!item.held.has(held)) return {};
  if constexpr (kSide == kQueries) {
    const int row = item.row(work, index).query * p.group + index % p.group;
    return {.of = {p.query<T>(work.problem.of_q, item.sequence, item.head, row)}};
  } else {
    Destination to{.of = {p.key<T>(work.problem.of_k, item.sequence, item.head, index),
                          p.key<T>(work.problem.of_v, item.sequence, item.head, index)}};
    if (p.is_paged && to.of[0] != nullptr) find_turn(to, work, item.sequence, item.head, index);
    return to;
  }
}

}  // namespace samebits::gpu::attention::backward
