// Works out, from lengths that only the device knows, each query's place in its keys' chains, which
// pages are shared, and how many work items there are.
#include <cub/block/block_scan.cuh>

#include "arith/pairs.cuh"
#include "cuda/attention/backward/work.h"

namespace samebits::gpu::attention::backward {
namespace {

// Carries an exclusive scan from one block's worth of values to the next.
template <class Join>
class RunningScan {
 public:
  SAMEBITS_DEVICE explicit RunningScan(Join join) : join_(join) {}

  // The whole block calls this.
  SAMEBITS_DEVICE int before(int value) {
    using Scan = cub::BlockScan<int, kOrderThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    int earlier = 0;
    int of_block = 0;
    Scan(storage).ExclusiveScan(value, earlier, total, join_, of_block);
    __syncthreads();
    total = join_(total, of_block);
    return earlier;
  }

  int total = 0;

 private:
  Join join_;
};

struct Larger {
  SAMEBITS_DEVICE int operator()(int a, int b) const { return max(a, b); }
};

// Only offsets that run backward can make a sum this large.
struct Sum {
  SAMEBITS_DEVICE int operator()(int a, int b) const {
    return static_cast<int>(lesser(std::int64_t{a} + b, AttentionProblem::kLargestCount));
  }
};

SAMEBITS_DEVICE void place_queries(const Work& work, const Sequence& s) {
  using enum arith::QueryKind;
  const AttentionProblem& p = work.problem.forward;
  RunningScan most_seen(Larger{});
  RunningScan leading(Sum{});
  RunningScan repeating(Sum{});
  __shared__ KeySpan of_repeating;
  if (threadIdx.x == 0) of_repeating = {s.keys, 0};
  for (int first = 0; first < s.queries; first += kOrderThreads) {
    const int query = first + static_cast<int>(threadIdx.x);
    const int seen = query < s.queries ? p.seen(s, query) : 0;
    const arith::QueryKind kind = arith::kind_of_query(seen, most_seen.before(seen));
    const int leaders = leading.before(kind == kLeading ? 1 : 0);
    const int repeaters = repeating.before(kind == kRepeating ? 1 : 0);
    const int from_the_end = s.queries - 1 - (query - leaders - repeaters);
    if (query >= s.queries) continue;
    if (kind == kRepeating) {
      atomicMin(&of_repeating.first, p.span(s, seen).first);
      atomicMax(&of_repeating.end, seen);
    }
    work.scratch.places[p.first_token(s) + query] = kind == kLeading     ? leaders
                                                    : kind == kRepeating ? ~repeaters
                                                                         : from_the_end;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  work.scratch.counts[s.index] = {leading.total, leading.total + repeating.total, of_repeating};
}

SAMEBITS_DEVICE void list_pages(const Work& work, const Sequence& s) {
  const AttentionProblem& p = work.problem.forward;
  const PageUses& uses = work.scratch.uses;
  const int end = ceil_div(s.first_slot + s.keys, p.page_size);
  for (int i = (s.first_slot + s.first_key) / p.page_size + static_cast<int>(threadIdx.x); i < end;
       i += kOrderThreads) {
    const std::int64_t page = p.table.at(s.index, i);
    const int entry = s.index * work.table_width() + i;
    if (page >= 0 && page < p.pages) uses.next[entry] = atomicExch(uses.first + page, entry + 1);
  }
}

SAMEBITS_DEVICE void count_tiles(const Work& work) {
  const AttentionProblem& p = work.problem.forward;
  RunningScan of_keys(Sum{});
  RunningScan of_queries(Sum{});
  for (int first = 0; first <= p.sequences(); first += kOrderThreads) {
    const int index = first + static_cast<int>(threadIdx.x);
    const Sequence s = index < p.sequences() ? p.sequence(index) : Sequence{};
    const int key_tiles =
        of_keys.before(ceil_div(s.keys - (s.first_key & -work.held_rows), work.held_rows));
    const int query_tiles = of_queries.before(ceil_div(s.queries * p.group, work.held_rows));
    if (index > p.sequences()) continue;
    work.first_tiles(kKeys)[index] = key_tiles;
    work.first_tiles(kQueries)[index] = query_tiles;
  }
}

__global__ void __launch_bounds__(kOrderThreads) order_queries(const __grid_constant__ Work work) {
  if (blockIdx.x == 0) return count_tiles(work);
  const Sequence s = work.problem.forward.sequence(static_cast<int>(blockIdx.x) - 1);
  place_queries(work, s);
  if (work.problem.forward.is_paged && s.keys > s.first_key) list_pages(work, s);
}

}  // namespace

const void* ordering_kernel() { return reinterpret_cast<const void*>(order_queries); }

}  // namespace samebits::gpu::attention::backward
