// A thread block takes one work item. Each warp takes 16 of its rows through the keys, and all
// share the copying.
#include <array>

#include "cuda/attention/epilogue.cuh"
#include "cuda/attention/fragments.cuh"
#include "cuda/attention/masked_tile.cuh"
#include "cuda/portable/attention/launch.h"
#include "cuda/portable/attention/panel_ring.cuh"

namespace samebits::gpu::attention::portable {
namespace {

// The head has nothing but zeros after kColumns.
template <class Config, int kWarps, int kColumns>
class Warp {
  using T = typename Config::Element;
  using Ring = PanelRing<Config, kWarps * 32>;
  using Results = Epilogue<Config, 0>;
  using Values = typename Results::Values;
  using Rows = Tile<Config::kHeadSize, kWarpRows>;
  // In registers. Wider heads leave none, and narrower ones would leave room for fewer blocks.
  static constexpr bool kHoldsQueries = Config::kHeadSize == 128;

 public:
  static constexpr int kBlockRows = kWarps * kWarpRows;

  struct Memory {
    std::array<Rows, kHoldsQueries ? 0 : kWarps> rows;
    typename Ring::Memory ring;
    Assignment<kBlockRows> own;
  };

  SAMEBITS_DEVICE Warp(const Work& work, Memory& memory)
      : work_(work),
        memory_(memory),
        warp_(uniform(static_cast<int>(threadIdx.x) / 32)),
        has_rows_(warp_ * kWarpRows < memory.own.item.rows),
        softmax_(work.problem.rate) {}

  SAMEBITS_DEVICE void run() {
    const Assignment<kBlockRows>& own = memory_.own;
    const KeyRange& keys = own.item.keys;
    typename Results::LocalTotals totals;
    Results epilogue(work_, &results(), totals, warp_);
    load_queries();
    // Rows that all see nothing have no key to stand in for the others.
    const bool sees_any = keys.seen_by_any.end > 0;
    Ring ring(work_, own.item, memory_.ring, sees_any ? keys.end_tile : 0);
    const int end_tile = uniform(keys.end_tile);
    if (!has_rows_) return only_copy(ring, sees_any ? end_tile : 0);
    if (sees_any) hold_queries();
#pragma unroll 1
    for (int tile = uniform(keys.first_tile); tile < end_tile;) {
      const int segment = tile / kSegmentTiles;
      const int end = min((segment + 1) * kSegmentTiles, end_tile);
      Values values = {};
#pragma unroll 1
      for (; tile < end; ++tile) {
        if (sees_any) add_tile(values, ring, tile);
      }
      epilogue.add(values, softmax_.end_segment(), own, segment, end == end_tile);
    }
  }

 private:
  static constexpr int kTileSteps = kTileKeys / kStep;
  static constexpr int kSteps = kColumns / Ring::kPanels / kStep;  // of a panel
  static constexpr int kCopyParts = 4;  // among the first of a panel's products

  // Queries that are held borrow the slot of v until the first barrier. The results take that of k
  // after the last.
  SAMEBITS_DEVICE Rows& queries() const { return rows_in(1); }
  SAMEBITS_DEVICE Rows& results() const { return rows_in(0); }
  SAMEBITS_DEVICE Rows& rows_in([[maybe_unused]] int slot) const {
    if constexpr (kHoldsQueries) {
      static_assert(Ring::kSlots == 2 && kWarps * sizeof(Rows) <= sizeof(typename Ring::Panel));
      return reinterpret_cast<Rows*>(memory_.ring.slots + slot)[warp_];
    } else {
      return memory_.rows[warp_];
    }
  }

  // Rows beyond the last repeat it.
  SAMEBITS_DEVICE void load_queries() {
    const AttentionProblem& p = work_.problem;
    const WorkItem& item = memory_.own.item;
    const int first = warp_ * kWarpRows;
    if (lane() < kWarpRows) memory_.own.seen[first + lane()] = item.seen(p, first + lane());
    if (!has_rows_ || item.keys.seen_by_any.end == 0) return;
#pragma unroll 1
    for (int row = lane() / kRowThreads; row < kWarpRows; row += 32 / kRowThreads) {
      const int number = item.first_row + min(first + row, item.rows - 1);
      const T* q = p.query<const T>(p.q, item.sequence, item.head, number);
      copy_row(queries(), row, q, p.q.stride, p.head_size, is_direct(q, p.q.stride));
    }
  }

  // They were copied with the first panel.
  SAMEBITS_DEVICE void hold_queries() {
    if constexpr (kHoldsQueries) {
      wait_for_copies<Ring::kSlots - 2>();
      __syncwarp();
      const Fragments<Role::kDown, kWarpRows> q(queries());
#pragma unroll
      for (int step = 0; step < kColumns / kStep; ++step) q_[step] = q(0, step);
    }
  }

  SAMEBITS_DEVICE void only_copy(Ring& ring, int end_tile) const {
    const KeyRange& keys = memory_.own.item.keys;
#pragma unroll 1
    for (int tile = keys.first_tile; tile < end_tile; ++tile) {
#pragma unroll 1
      for (int panel = 0; panel < 2 * Ring::kPanels; ++panel) {
        ring.next(tile, panel, keys.needs_mask(tile)).template start_copies<1>(0);
      }
    }
  }

  SAMEBITS_DEVICE void add_tile(Values& values, Ring& ring, int tile) {
    const AttentionProblem& p = work_.problem;
    const bool needs_mask = memory_.own.item.keys.needs_mask(tile);
    Scores scores = {};
#pragma unroll
    for (int panel = 0; panel < Ring::kPanels; ++panel) {
      add_scores(scores, ring.next(tile, panel, needs_mask), panel);
    }
    if (unlikely(p.has_cap())) OnlineSoftmax::cap(scores, p.scale_over_cap);
    if (unlikely(needs_mask)) hide_unseen<Config>(scores, work_, memory_.own, warp_, tile);
    softmax_.raise_top(scores);
    softmax_.rescale(values);
    softmax_.rescale_sums();
    Fragment weights[kTileSteps];
#pragma unroll
    for (int panel = 0; panel < Ring::kPanels; ++panel) {
      const auto arrival = ring.next(tile, Ring::kPanels + panel, needs_mask);
      const Fragments<Role::kWeighed, kTileKeys> v(arrival.panel);
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        if (panel == 0) softmax_.weigh<T>(weights[step].pairs, scores, 4 * step);
#pragma unroll
        for (int i = 0; i < kSteps; ++i) {
          add_step<T>(values + (panel * kSteps + i) * 8, weights[step], v(step * kStep, i));
        }
        if (step < kCopyParts) arrival.template start_copies<kCopyParts>(step);
      }
    }
    if (unlikely(needs_mask)) {
      restore_non_finite<T>(values, ring.spoiled(tile), work_, memory_.own, warp_, tile);
    }
  }

  SAMEBITS_DEVICE void add_scores(Scores& scores, const typename Ring::Arrival& arrival,
                                  int panel) const {
    const Fragments<Role::kDown, kWarpRows> q(queries());
    const Fragments<Role::kAcross, kTileKeys> k(arrival.panel);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Fragment own = kHoldsQueries ? q_[panel * kSteps + step] : q(0, panel * kSteps + step);
#pragma unroll
      for (int i = 0; i < kTileSteps; ++i) {
        add_step<T>(scores + 8 * i, own, k(i * kStep, step));
        const int part = (step * kTileSteps + i) / 4;
        if (i % 4 == 3 && part < kCopyParts) arrival.template start_copies<kCopyParts>(part);
      }
    }
  }

  const Work& work_;
  Memory& memory_;
  int warp_;
  bool has_rows_;
  OnlineSoftmax softmax_;
  Fragment q_[kColumns / kStep];
};

template <class Config, int kWarps, int kColumns>
__global__ void __launch_bounds__(kWarps * 32, Config::kHeadSize == 64 ? 3 : 1)
    attend_portably(const __grid_constant__ Work work) {
  using Own = Warp<Config, kWarps, kColumns>;
  extern __shared__ __align__(1024) std::byte bytes[];
  auto& memory = *reinterpret_cast<typename Own::Memory*>(bytes);
  if (threadIdx.x < 32) {
    const auto item = WorkItem::number<Own::kBlockRows>(work, blockIdx.x, work.splits);
    if (lane() == 0) memory.own.item = item;
  }
  __syncthreads();
  if (memory.own.item.keys.tiles() > 0) Own(work, memory).run();
}

template <class Config, int kWarps, int kColumns = Config::kHeadSize>
Kernel kernel_of() {
  constexpr int kSharedBytes = sizeof(typename Warp<Config, kWarps, kColumns>::Memory);
  static_assert(kSharedBytes <= kSharedMemory);
  return {reinterpret_cast<const void*>(attend_portably<Config, kWarps, kColumns>), kSharedBytes};
}

// More warps share the copying, but then one block fills a multiprocessor's registers, and decode
// has too few bytes on their way. Other head sizes have no room for them, or gain nothing.
int warps_for(const AttentionProblem& p) {
  const bool has_many_rows = p.tokens() * p.group / greater(p.batch, 1) > 4 * kWarpRows;
  return padded_head_size(p) == 128 && has_many_rows ? 8 : 4;
}

}  // namespace

int block_rows(const AttentionProblem& problem) { return warps_for(problem) * kWarpRows; }

void launch(const Gpu& gpu, const Work& work, Stream stream) {
  const int warps = warps_for(work.problem);
  const Kernel kernel = with_config(work.problem, [&]<class Config>(Config) {
    if constexpr (Config::kHeadSize == 128) {
      if (warps == 8 && work.problem.head_size <= 96) return kernel_of<Config, 8, 96>();
      if (warps == 8) return kernel_of<Config, 8>();
    }
    return kernel_of<Config, 4>();
  });
  launch_kernel(gpu, "attention",
                {.kernel = kernel.function,
                 .blocks = std::int64_t{work.items_per_split} * work.splits,
                 .threads = static_cast<unsigned>(warps) * 32,
                 .shared_bytes = kernel.shared_bytes},
                stream, work);
}

}  // namespace samebits::gpu::attention::portable
