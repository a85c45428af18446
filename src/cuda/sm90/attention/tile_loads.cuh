// A tile in shared memory, and the ways in which one warp fills it.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/common/pack.cuh"
#include "cuda/sm90/attention/params.h"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/shapes.h"

namespace samebits::gpu::attention {

template <int kHeadSize, int kRows = kTileKeys>
struct alignas(1024) Tile {
  static constexpr int kPanelBytes = kRows * kBlockRowBytes;
  static constexpr int kPanels = kHeadSize / kPanelColumns;

  std::byte bytes[kPanels * kPanelBytes];

  // A row's chunks have 16 bytes each.
  SAMEBITS_DEVICE std::byte* chunk(unsigned row, unsigned index) {
    return bytes + index / 8 * kPanelBytes + row * kBlockRowBytes + (index % 8 ^ row % 8) * 16;
  }
};

// The infinities and NaNs that a producer has replaced by zeros in a tile of v.
template <int kHeadSize>
struct NonFiniteValues {
  bool any;
  std::uint8_t first_key[kHeadSize];  // in each column, or kTileKeys
};

// Starts to copy vectors to the rows [first, end). source(row) gives each, or null for NaNs. Those
// that are contiguous and aligned come by cp.async.
template <class T, int kHeadSize, int kRows, class Source>
SAMEBITS_DEVICE void gather(Tile<kHeadSize, kRows>& tile, int first, int end, std::int64_t stride,
                            Source source) {
  constexpr int kChunk = Pack<T>::kSize;
#pragma unroll 1
  for (; first < end; first += 32) {
    const T* own = source(min(first + lane(), end - 1));
    if (unlikely(!__all_sync(~0U, stride == 1 && own != nullptr && is_aligned(own, 16)))) {
#pragma unroll 1
      for (int i = 0; i < kHeadSize; ++i) {
        reinterpret_cast<T*>(tile.chunk(first + lane(), i / kChunk))[i % kChunk] =
            own == nullptr ? arith::narrow<T>(NAN) : own[i * stride];
      }
      continue;
    }
#pragma unroll
    for (int done = 0; done < 32; done += 4) {  // eight threads take a row
      const int row = done + lane() / 8;
      const T* vector = of_lane(own, row);
      const auto to = cute::cast_smem_ptr_to_uint(tile.chunk(row, lane() % 8));
#pragma unroll
      for (int panel = 0; panel < Tile<kHeadSize>::kPanels; ++panel) {
        if (first + row >= end) break;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                         to + first * kBlockRowBytes + panel * Tile<kHeadSize, kRows>::kPanelBytes),
                     "l"(vector + lane() % 8 * kChunk + panel * kPanelColumns)
                     : "memory");
      }
    }
  }
}

// A tile's first `count` keys as runs of KeyMaps::run_keys, each of which TMA can take as one box.
// A thread knows where one of them lies.
class Runs {
 public:
  SAMEBITS_DEVICE Runs(const KeyMaps& maps, const AttentionProblem& p, const Sequence& s, int head,
                       int first_key, int count)
      : maps_(maps), head_(head), exist_(maps.run_keys > 0) {
    const int first_slot = s.first_slot + first_key;
    keys_ = count;
    token_ = first_slot;
    outer_ = p.key_offsets.exists() ? 0 : s.index;
    if (!exist_ || !p.table.exists() || count == 0) return;
    bool holds = true;
    if (p.is_paged) {
      const int slot = first_slot + min(lane() * maps.run_keys, count - 1);
      const std::int64_t page = p.table.at(s.index, slot / p.page_size);
      token_ = slot % p.page_size & -maps.run_keys;
      outer_ = static_cast<int>(page);
      holds = (first_slot & (maps.run_keys - 1)) == 0 && page >= 0 && page < p.pages;
    } else {
      const std::int64_t token = p.table.at(s.index, first_slot);
      token_ = static_cast<int>(token);
      holds = token >= 0 && token <= p.pages - count;
#pragma unroll
      for (int done = 0; done < kTileKeys; done += 32) {
        const int key = min(done + lane(), count - 1);
        holds &= p.table.at(s.index, first_slot + key) == token + key;
      }
    }
    exist_ = __all_sync(~0U, holds);
  }

  SAMEBITS_DEVICE bool exist() const { return exist_; }

  // The last run is copied whole, and `barrier` is told to expect them all.
  template <int kHeadSize>
  SAMEBITS_DEVICE void copy(Tile<kHeadSize>& tile, const CUtensorMap& map, FullBarrier& barrier,
                            bool is_read_once) const {
    using Hint = cute::TMA::CacheHintSm90;
    const auto hint = is_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL;
#pragma unroll 1
    for (int run = 0, key = 0; key < keys_; ++run, key += maps_.run_keys) {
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
  int keys_;
  int token_;
  int outer_;  // the page, or the row of the batch
};

// In a tile of v, all rows see the keys before `seen_by_all`, and none those from `seen_by_any` on.
// A weight of 0 would not keep an infinity or a NaN from a row, so any from `seen_by_all` on become
// zeros.
template <class T, int kHeadSize>
SAMEBITS_DEVICE void clean(Tile<kHeadSize>& tile, NonFiniteValues<kHeadSize>& non_finite,
                           int seen_by_all, int seen_by_any) {
  // Whole rows need no regard for the swizzle.
  const auto for_each_chunk = [&](int first, int end, auto visit) {
#pragma unroll 2
    for (int at = first * kBlockRowBytes + lane() * 16; at < end * kBlockRowBytes; at += 32 * 16) {
#pragma unroll
      for (int i = 0; i < Tile<kHeadSize>::kPanels; ++i) visit(tile.bytes + i * kPanelBytes + at);
    }
  };
  for_each_chunk(seen_by_any, kTileKeys, [](std::byte* chunk) { Pack<T>{}.store_aligned(chunk); });
  arith::Pair<T> largest{};
  for_each_chunk(seen_by_all, seen_by_any, [&](const std::byte* chunk) {
    const auto& [pairs] = Pack<T>::load_aligned(chunk);
    largest = arith::larger_magnitudes(
        arith::larger_magnitudes(arith::larger_magnitudes(pairs[0], pairs[1]), largest),
        arith::larger_magnitudes(pairs[2], pairs[3]));
  });
  const bool any =
      __any_sync(~0U, !arith::is_finite(largest.low()) || !arith::is_finite(largest.high()));
  if (lane() == 0) non_finite.any = any;
  if (!unlikely(any)) return;
#pragma unroll 1
  for (int column = lane(); column < kHeadSize; column += 32) {
    int first_found = kTileKeys;
#pragma unroll 1
    for (int key = seen_by_any - 1; key >= seen_by_all; --key) {
      T& value = reinterpret_cast<T*>(tile.chunk(key, column / 8))[column % 8];
      if (arith::is_finite(value)) continue;
      value = T{};
      first_found = key;
    }
    non_finite.first_key[column] = first_found;
  }
}

}  // namespace samebits::gpu::attention
