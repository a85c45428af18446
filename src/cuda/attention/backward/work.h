// What the host tells the kernels of attention's backward pass.
//
// Two small kernels copy the queries and the result's gradient into the order of their chains. A
// main kernel then runs twice: once with a thread block holding keys while the queries stream
// past, and once the other way round. Each gradient is thus one chain in one accumulator. That
// costs seven products where five would do, but no thread block adds to another's sum.
#pragma once

#include "arith/attention_gradients.h"
#include "cuda/attention/work.h"

namespace samebits::gpu::attention::backward {

// Whose gradients a run of the main kernel computes.
enum Side : std::uint8_t { kKeys, kQueries, kSides };

// Of one head of one query.
struct alignas(16) QueryRow {
  float offset;  // arith::offset_of
  float mean;    // see arith::score_gradient
  int seen;
  int query;  // where in its sequence it was
};

// Of a sequence's queries; see arith::QueryKind.
struct QueryCounts {
  int leading;
  int seeing;            // those and the repeating ones
  KeySpan of_repeating;  // has every key that one of those sees
};

// Sequences may share a page, and one may list it twice. Its keys' gradients are then added in the
// order of the block table, each use waiting for its turn.
struct PageUses {
  // A list for each page, in any order, of entries of the table. They count from 1, and 0 ends it.
  int* first;  // [page]
  int* next;   // [entry]
  int* turns;  // [page][slot][head of keys]: how many uses have been added, to k and to v
};

// The workspace. A row is a head of a query, numbered by `first_row`.
struct Scratch {
  unsigned long long* tickets;  // [side]: how many work items have been dealt out
  PageUses uses;
  int* first_tiles;     // [side][sequence, and one more]
  QueryCounts* counts;  // [sequence]
  int* places;          // [token]: its place in the order, or ~(its place among the repeating ones)
  QueryRow* rows;       // [head of keys][row]
  void* vectors;        // [q or gradient][head of keys][row][padded head size], all finite
};

struct Work {
  AttentionGradientProblem problem;
  Scratch scratch;
  int held_rows;  // by a thread block of the main kernel: a power of two

  SAMEBITS_HD int first_row(const Sequence& s) const {
    return problem.forward.first_token(s) * problem.forward.group;
  }
  SAMEBITS_HD int rows_per_head() const { return problem.forward.tokens() * problem.forward.group; }
  SAMEBITS_HD QueryRow* rows_of(const Sequence& s, int head) const {
    return scratch.rows + head * rows_per_head() + first_row(s);
  }
  SAMEBITS_HD int* first_tiles(Side side) const {
    return scratch.first_tiles + std::int64_t{side} * (problem.forward.sequences() + 1);
  }
  SAMEBITS_HD int table_width() const { return problem.forward.slots / problem.forward.page_size; }
};

// Of the main kernel in teams.cuh. A team is the warps that work on one of a tile's two matrices,
// and each of them holds as many bands of 16 rows as its registers allow.
inline constexpr int kTeamWarps = 4;
inline constexpr int kTeamThreads = kTeamWarps * 32;
SAMEBITS_HD constexpr int bands_for(int head_size) { return head_size <= 128 ? 2 : 1; }
SAMEBITS_HD constexpr int team_rows_for(int head_size) {
  return kTeamWarps * bands_for(head_size) * kWarpRows;
}

// Both take the Work. A block of the first orders a sequence, and one more block counts tiles.
inline constexpr int kOrderThreads = 512;
const void* ordering_kernel();

// A warp of it copies this many values of one token.
inline constexpr int kArrangeWarps = 8;
inline constexpr int kArrangeWarpValues = 256;
const void* arranging_kernel(const AttentionProblem& problem);

}  // namespace samebits::gpu::attention::backward
