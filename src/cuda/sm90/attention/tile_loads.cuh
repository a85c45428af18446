// The ways in which one warp fills a tile in shared memory.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/attention/spoiled_keys.cuh"
#include "cuda/attention/tile.cuh"
#include "cuda/sm90/attention/params.h"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/shapes.h"

namespace samebits::gpu::attention {

// Starts to copy vectors to the rows [first, end). source(row) gives each, or null for NaNs. Those
// that are contiguous and aligned come by cp.async. `first` is a multiple of 32.
template <class T, int kHeadSize, int kRows, class Source>
SAMEBITS_DEVICE void gather(Tile<kHeadSize, kRows>& tile, int first, int end, std::int64_t stride,
                            int head_size, Source source) {
  constexpr int kChunk = Pack<T>::kSize;
#pragma unroll 1
  for (; first < end; first += 32) {
    const T* own = source(min(first + lane(), end - 1));
    if (unlikely(!__all_sync(~0U, stride == 1 && own != nullptr && is_aligned(own, 16)))) {
#pragma unroll 1
      for (int i = 0; i < kHeadSize; ++i) {
        reinterpret_cast<T*>(tile.chunk(first + lane(), i / kChunk))[i % kChunk] =
            i >= head_size   ? T{}
            : own == nullptr ? arith::narrow<T>(NAN)
                             : own[i * stride];
      }
      continue;
    }
#pragma unroll
    for (int done = 0; done < 32; done += 4) {  // eight threads take a row
      const int row = done + lane() / 8;
      const T* vector = of_lane(own, row);
      const int column = lane() % 8 * kChunk;
      const std::byte* to = tile.chunk(row, lane() % 8) + first * kPanelRowBytes;
#pragma unroll
      for (int panel = 0; panel < Tile<kHeadSize>::kPanels; ++panel) {
        if (first + row >= end) break;
        start_copy(to + panel * Tile<kHeadSize, kRows>::kPanelBytes,
                   vector + column + panel * kPanelColumns,
                   column < head_size - panel * kPanelColumns);
      }
    }
  }
}

// Of the tile that starts at `first_key`. Rows that are not `present` may then hold anything.
template <class T, int kHeadSize>
SAMEBITS_DEVICE void gather_keys(Tile<kHeadSize>& tile, const AttentionProblem& p,
                                 const Heads<const void>& of, const Sequence& s, int head,
                                 int first_key, KeySpan present) {
  gather<T>(tile, present.first & -32, present.end, of.stride, p.head_size,
            [&](int key) { return p.key<T>(of, s, head, first_key + max(key, present.first)); });
}

// A tile's `present` keys as runs of KeyMaps::run_keys, each of which TMA can take as one box. A
// thread knows where one of them lies.
class Runs {
 public:
  SAMEBITS_DEVICE Runs(const KeyMaps& maps, const AttentionProblem& p, const Sequence& s, int head,
                       int first_key, KeySpan present)
      : maps_(maps), head_(head), exist_(maps.run_keys > 0), present_(present) {
    const int first_slot = s.first_slot + first_key;
    const auto nearest = [&](int key) { return min(max(key, present.first), present.end - 1); };
    token_ = first_slot;
    outer_ = p.key_offsets.exists() ? 0 : s.index;
    if (!exist_ || !p.table.exists() || present.end == 0) return;
    bool holds = true;
    if (p.is_paged) {
      const int slot = first_slot + nearest(lane() * maps.run_keys);
      const std::int64_t page = p.table.at(s.index, slot / p.page_size);
      token_ = slot % p.page_size & -maps.run_keys;
      outer_ = static_cast<int>(page);
      holds = (first_slot & (maps.run_keys - 1)) == 0 && page >= 0 && page < p.pages;
    } else {
      const std::int64_t token = p.table.at(s.index, first_slot + present.first);
      holds = token >= 0 && token <= p.pages - present.size();
      token_ = holds ? static_cast<int>(token) - present.first : 0;
#pragma unroll
      for (int done = 0; done < kTileKeys; done += 32) {
        const int key = nearest(done + lane());
        holds &= p.table.at(s.index, first_slot + key) == token_ + key;
      }
    }
    exist_ = __all_sync(~0U, holds);
  }

  SAMEBITS_DEVICE bool exist() const { return exist_; }

  // Runs are copied whole, and `barrier` is told to expect them all.
  template <int kHeadSize>
  SAMEBITS_DEVICE void copy(Tile<kHeadSize>& tile, const CUtensorMap& map, FullBarrier& barrier,
                            bool is_read_once) const {
    using Hint = cute::TMA::CacheHintSm90;
    const auto hint = is_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
#pragma unroll 1
    for (int run = 0, key = 0; key < present_.end; ++run, key += maps_.run_keys) {
      if (key + maps_.run_keys <= present_.first) continue;
      const int token = __shfl_sync(~0U, token_, run);
      const int outer = __shfl_sync(~0U, outer_, run);
      if (!cute::elect_one_sync()) continue;
      barrier.expect_transaction(maps_.run_keys * kHeadSize * 2);
#pragma unroll
      for (int panel = 0; panel < Tile<kHeadSize>::kPanels; ++panel) {
        cute::SM90_TMA_LOAD_4D::copy(&map, address_of(barrier), static_cast<std::uint64_t>(hint),
                                     tile.bytes + panel * kPanelBytes + key * kBlockRowBytes,
                                     panel * kPanelColumns, token, head_, outer);
      }
    }
  }

 private:
  const KeyMaps& maps_;
  int head_;
  bool exist_;
  KeySpan present_;
  int token_;
  int outer_;  // the page, or the row of the batch
};

// Makes zeros of the rows that are not `present`, and of what is not finite in those that are not
// `seen_by_all`.
template <class T, int kHeadSize>
SAMEBITS_DEVICE void clean(Tile<kHeadSize>& tile, SpoiledKeys& spoiled, KeySpan present,
                           KeySpan seen_by_all) {
  // Of the rows of `outer` that lie on either side of `inner`. The swizzle stays within a row.
  const auto for_each_chunk = [&](KeySpan outer, KeySpan inner, auto visit) {
    const int rows = outer.size() - inner.size();
#pragma unroll 2
    for (int row = outer.first + lane() / 8; row < outer.first + rows; row += 4) {
      const int key = row < inner.first ? row : row + inner.size();
      std::byte* chunk = tile.bytes + key * kPanelRowBytes + lane() % 8 * 16;
#pragma unroll
      for (int i = 0; i < Tile<kHeadSize>::kPanels; ++i) visit(chunk + i * kPanelBytes, key);
    }
  };
  for_each_chunk({0, kTileKeys}, present,
                 [](std::byte* chunk, int) { Pack<T>{}.store_aligned(chunk); });
  if (lane() == 0) spoiled = {};
  arith::Pair<T> largest{};
  for_each_chunk(present, seen_by_all, [&](const std::byte* chunk, int) {
    largest = largest_magnitudes(Pack<T>::load_aligned(chunk), largest);
  });
  __syncwarp();
  if (!unlikely(!are_finite(largest))) return;
  for_each_chunk(present, seen_by_all,
                 [&](std::byte* chunk, int key) { set_aside_non_finite<T>(chunk, key, spoiled); });
}

}  // namespace samebits::gpu::attention
