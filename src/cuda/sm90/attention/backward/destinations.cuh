// Where gradients go, and in what turn if their page is shared.
#pragma once

#include "cuda/sm90/attention/backward/shared.cuh"

namespace samebits::gpu::attention::backward {

template <class T>
SAMEBITS_DEVICE Destination of_query(const Params& params, const WorkItem& item, int row,
                                     int query) {
  const AttentionProblem& p = params.problem.forward;
  return {.of = {p.query<T>(params.problem.of_q, item.sequence, item.head,
                            query * p.group + row % p.group)}};
}

// Counts the uses of a key's slot that come before this one.
SAMEBITS_DEVICE void find_turn(Destination& to, const Params& params, const Sequence& s, int head,
                               int key) {
  const AttentionProblem& p = params.problem.forward;
  const PageUses& uses = params.scratch.uses;
  const int width = params.table_width();
  const int column = (s.first_slot + key) / p.page_size;
  const int within = (s.first_slot + key) % p.page_size;
  const std::int64_t page = p.table.at(s.index, column);
  for (int use = uses.first[page]; use != 0; use = uses.next[use - 1]) {
    const int entry = use - 1;
    if (entry == s.index * width + column) continue;
    const Sequence other = p.sequence(entry / width);
    const int others_key = entry % width * p.page_size + within - other.first_slot;
    if (others_key < 0 || others_key >= other.keys) continue;
    to.turns = uses.turns + (page * p.page_size + within) * p.kv_heads + head;
    if (entry < s.index * width + column) ++to.turn;
  }
}

template <class T>
SAMEBITS_DEVICE Destination of_key(const Params& params, const WorkItem& item, int key) {
  const AttentionProblem& p = params.problem.forward;
  Destination to{.of = {p.key<T>(params.problem.of_k, item.sequence, item.head, key),
                        p.key<T>(params.problem.of_v, item.sequence, item.head, key)}};
  if (p.is_paged && to.of[0] != nullptr) find_turn(to, params, item.sequence, item.head, key);
  return to;
}

}  // namespace samebits::gpu::attention::backward
