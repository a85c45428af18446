// The shared memory of teams.cuh, and how a thread block fills it.
#pragma once

#include "cuda/attention/backward/destinations.cuh"
#include "cuda/attention/copies.cuh"
#include "cuda/attention/spoiled_keys.cuh"

namespace samebits::gpu::attention::backward {

template <int kHeadSize, int kStreamedRows>
struct TeamMemory {
  static constexpr int kBands = bands_for(kHeadSize);
  static constexpr int kHeld = team_rows_for(kHeadSize);
  static constexpr int kStreamed = kStreamedRows;  // at a time
  // One for each team to work on, and the others on their way.
  static constexpr int kSlots = 4;

  struct Streaming {
    Tile<kHeadSize, kStreamed> slots[kSlots][kMatrices];
    // The weights, from the first team to the second, as they lie in the registers.
    float4 handed_on[2][kTeamWarps][kBands * kStreamed / 8][32];
  };

  union {
    Tile<kHeadSize, kHeld> held[kMatrices];  // until they are in registers
    Streaming streaming;
    float spoilage[kMatrices][kHeld];  // once the chains are finished
  };
  QueryRow queries[kSlots * kStreamed];  // those of the slots, or all that are held
  SpoiledKeys spoiled[kSlots];
  WorkItem item;

  static_assert(kSlots * kStreamed >= kHeld && kStreamed <= 32);
};

// One team calls these.
template <class Config, class Memory, Side kSide>
class TileLoader {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;

 public:
  SAMEBITS_DEVICE TileLoader(const Work& work, Memory& memory) : work_(work), memory_(memory) {}

  SAMEBITS_DEVICE void load_held() const {
    const WorkItem& item = memory_.item;
    const KeySpan rows{item.first_held + item.held.first, item.first_held + item.held.end};
    if constexpr (kSide == kKeys) {
      load_keys(memory_.held, item.first_held, rows);
    } else {
      if (thread() < Memory::kSlots) memory_.spoiled[thread()] = {};
      load_queries(memory_.held, memory_.queries, item.first_held, rows.end);
    }
    commit_copies();
  }

  // Of the streamed rows from `first` on, if there are any.
  SAMEBITS_DEVICE void load(int slot, int first) const {
    const KeySpan rows = memory_.item.streamed;
    if (first < rows.end) {
      auto& tiles = memory_.streaming.slots[slot];
      if constexpr (kSide == kKeys) {
        load_queries(tiles, memory_.queries + slot * Memory::kStreamed, first, rows.end);
      } else {
        load_keys(tiles, first, rows);
      }
    }
    commit_copies();
  }

  // Of a tile of k that has landed. A thread may read what it has copied itself without a barrier.
  SAMEBITS_DEVICE void clean(int slot) const {
    auto& k = memory_.streaming.slots[slot][0];
#pragma unroll 1
    for (int row = thread() / kRowThreads; row < Memory::kStreamed; row += kRowsAtOnce) {
#pragma unroll 1
      for (int chunk = thread() % kRowThreads; chunk < kHeadSize / 8; chunk += kRowThreads) {
        set_aside_non_finite<T>(k.chunk(row, chunk), row, memory_.spoiled[slot]);
      }
    }
  }

 private:
  static constexpr int kRowsAtOnce = kTeamThreads / kRowThreads;

  SAMEBITS_DEVICE static int thread() { return threadIdx.x % kTeamThreads; }

  // A key that is not `present` is stood in for by the nearest that is.
  template <int kRows>
  SAMEBITS_DEVICE void load_keys(Tile<kHeadSize, kRows> (&tiles)[kMatrices], int first,
                                 KeySpan present) const {
    const AttentionProblem& p = work_.problem.forward;
    const WorkItem& item = memory_.item;
    // A row's threads each look up another of the vectors that they will copy together.
    constexpr int kVectors = lesser(kMatrices * kRows / kRowsAtOnce, kRowThreads);
    const int own = thread() % kVectors;
    const Heads<const void>& of = own % kMatrices == 0 ? p.k : p.v;
#pragma unroll 1
    for (int row = thread() / kRowThreads; row < kRows; row += kVectors / kMatrices * kRowsAtOnce) {
      const int key = first + row + own / kMatrices * kRowsAtOnce;
      const T* found =
          p.key<T>(of, item.sequence, item.head, min(max(key, present.first), present.end - 1));
      const auto copy = [&](int i, bool is_direct) {
        const T* vector = of_lane(found, (lane() & -kRowThreads) + i);
        copy_row(tiles[i % kMatrices], row + i / kMatrices * kRowsAtOnce, vector,
                 i % kMatrices == 0 ? p.k.stride : p.v.stride, p.head_size, is_direct);
      };
      if (unlikely(!__all_sync(~0U, is_direct(found, of.stride)))) {
#pragma unroll 1
        for (int i = 0; i < kVectors; ++i) copy(i, false);
      } else {
#pragma unroll
        for (int i = 0; i < kVectors; ++i) copy(i, true);
      }
    }
  }

  // Rows from `end` on are zeros, and see nothing.
  template <int kRows>
  SAMEBITS_DEVICE void load_queries(Tile<kHeadSize, kRows> (&tiles)[kMatrices], QueryRow* notes,
                                    int first, int end) const {
    const AttentionProblem& p = work_.problem.forward;
    const QueryRow* rows = work_.rows_of(memory_.item.sequence, memory_.item.head) + first;
    if (thread() < kRows) start_copy(notes + thread(), rows + thread(), first + thread() < end);
    const int own_row = thread() / kRowThreads;
    const int chunk = thread() % kRowThreads;
    const T* from = static_cast<const T*>(work_.scratch.vectors) +
                    (rows - work_.scratch.rows + own_row) * kHeadSize + chunk * Pack<T>::kSize;
#pragma unroll
    for (int matrix = 0; matrix < kMatrices; ++matrix) {
#pragma unroll
      for (int row = 0; row < kRows; row += kRowsAtOnce) {
#pragma unroll
        for (int panel = 0; panel < Tile<kHeadSize>::kPanels; ++panel) {
          start_copy(tiles[matrix].chunk(own_row, chunk) + (panel * kRows + row) * kPanelRowBytes,
                     from + row * kHeadSize + panel * kPanelColumns, first + own_row + row < end);
        }
      }
      from += std::int64_t{p.tokens()} * p.heads() * kHeadSize;
    }
  }

  const Work& work_;
  Memory& memory_;
};

}  // namespace samebits::gpu::attention::backward
