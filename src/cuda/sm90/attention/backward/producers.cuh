// The warps that feed the consumers: one finds work items, one loads the held tile, and two load a
// matrix each of the tiles that stream.
#pragma once

#include <climits>

#include "cuda/sm90/attention/backward/destinations.cuh"

namespace samebits::gpu::attention::backward {

template <class Config, Side kSide>
class Producers {
  using T = typename Config::Element;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kRowsPerLane = kBlockRows / 32;

 public:
  SAMEBITS_DEVICE Producers(const Params& params, Shared<kHeadSize>& shared)
      : params_(params), p_(params.problem.forward), shared_(shared) {}

  SAMEBITS_DEVICE void schedule() {
    for (unsigned number = 0;; ++number) {
      shared_.item_ring.sleep_until_empty(number);
      WorkItem item{};
      while (item.held == 0) {
        unsigned long long ticket = 0;
        if (lane() == 0) ticket = atomicAdd(params_.scratch.tickets + kSide, 1);
        item = WorkItem::number<kSide>(params_, uniform(ticket));
      }
      if (lane() == 0) shared_.item = item;
      shared_.item_ring.publish(number);
      if (item.is_last()) return;
    }
  }

  SAMEBITS_DEVICE void hold() {
    for (unsigned number = 0;; ++number) {
      const WorkItem item = take_item(number);
      shared_.item_ring.release(number);
      assign(shared_.assignment(number), item);
      shared_.held_ring.sleep_until_empty(number);
#pragma unroll 1
      for (int matrix = 0; matrix < kMatrices && !item.is_last(); ++matrix) {
        FullBarrier& full = shared_.held_ring.full(number);
        if constexpr (kSide == kKeys) {
          load_keys(shared_.held[matrix], full, item, matrix, item.first_held, item.held);
        } else {
          load_queries(shared_.held[matrix], full, item, matrix, item.first_held);
        }
      }
      shared_.held_ring.publish(number);
      if (item.is_last()) return;
    }
  }

  SAMEBITS_DEVICE void stream(int matrix) {
    unsigned entry = 0;
    for (unsigned number = 0;; ++number) {
      const WorkItem item = take_item(number);
      if (item.is_last()) return;
#pragma unroll 1
      for (int tile = 0; tile < item.tiles(); ++tile, ++entry) {
        // The next item is asked for only just in time, or it could be kept from an idle block.
        if (tile == max(item.tiles() - 2, 0)) shared_.item_ring.release(number);
        const int first = item.first_streamed + tile * kTileKeys;
        if constexpr (kSide == kKeys) {
          stream_queries(entry, item, matrix, first);
        } else {
          stream_keys(entry, item, matrix, first);
        }
        shared_.ring.publish(entry);
      }
    }
  }

 private:
  SAMEBITS_DEVICE WorkItem take_item(unsigned number) {
    shared_.item_ring.sleep_until_full(number);
    const WorkItem item = shared_.item;
    __syncwarp();
    return item;
  }

  SAMEBITS_DEVICE static void note(TileNotes& notes, int index, const QueryRow& row) {
    notes.offsets[index] = row.offset;
    notes.means[index] = row.mean;
    notes.seen[index] = row.seen;
  }

  SAMEBITS_DEVICE void assign(Assignment& assignment, const WorkItem& item) const {
    if (lane() == 0) {
      assignment.tiles = item.tiles();
      assignment.notes.first_key = item.first_held;
    }
#pragma unroll 1
    for (int i = lane(); i < kBlockRows; i += 32) {
      const int index = item.first_held + i;
      Destination to{};
      if constexpr (kSide == kKeys) {
        if (i < item.held) to = of_key<T>(params_, item, index);
      } else if (i < item.held) {
        const QueryRow row = item.row(params_, index);
        note(assignment.notes, i, row);
        to = of_query<T>(params_, item, index, row.query);
      }
      assignment.destinations[i] = to;
    }
    __syncwarp();
  }

  // Rows past the sequence's end are the next one's, or zeros. Either are finite.
  SAMEBITS_DEVICE void load_queries(Tile<kHeadSize>& tile, FullBarrier& barrier,
                                    const WorkItem& item, int matrix, int first) const {
    if (!cute::elect_one_sync()) return;
    barrier.expect_transaction(sizeof(tile));
#pragma unroll
    for (int panel = 0; panel < Tile<kHeadSize>::kPanels; ++panel) {
      cute::SM90_TMA_LOAD_4D::copy(
          &params_.vector_map, address_of(barrier),
          static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
          tile.bytes + panel * kPanelBytes, panel * kPanelColumns,
          params_.first_row(item.sequence) + first, item.head, matrix);
    }
  }

  // Rows from `count` on may hold anything.
  SAMEBITS_DEVICE void load_keys(Tile<kHeadSize>& tile, FullBarrier& barrier, const WorkItem& item,
                                 int matrix, int first, int count) const {
    const KeyMaps& maps = params_.maps;
    const Runs runs(maps, p_, item.sequence, item.head, first, count);
    if (runs.exist()) return runs.copy(tile, matrix == 0 ? maps.k : maps.v, barrier, false);
    const Heads<const void>& of = matrix == 0 ? p_.k : p_.v;
    gather<T>(tile, 0, count, of.stride,
              [&](int key) { return p_.key<T>(of, item.sequence, item.head, first + key); });
    asm volatile("cp.async.wait_all;" ::: "memory");
    cutlass::arch::fence_view_async_shared();  // wgmma does not read as these threads wrote
  }

  SAMEBITS_DEVICE void stream_queries(unsigned entry, const WorkItem& item, int matrix, int first) {
    QueryRow rows[kRowsPerLane] = {};
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int index = first + 32 * i + lane();
      if (matrix == 0 && index < item.end_streamed) rows[i] = item.row(params_, index);
    }
    const unsigned slot = shared_.ring.slot(entry);
    shared_.ring.sleep_until_empty(entry);
    load_queries(shared_.streamed[slot][matrix], shared_.ring.full(entry), item, matrix, first);
    if (matrix != 0) return;
    bool hides = false;
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      note(shared_.notes[slot], 32 * i + lane(), rows[i]);
      hides |= rows[i].seen < item.first_held + item.held;
    }
    hides = __any_sync(~0U, hides);
    if (lane() == 0) shared_.notes[slot].needs_mask = hides;
  }

  // A score's gradient of 0 would not keep an infinity in k from a query, so k is cleaned as the
  // forward pass cleans v.
  SAMEBITS_DEVICE void stream_keys(unsigned entry, const WorkItem& item, int matrix, int first) {
    const unsigned slot = shared_.ring.slot(entry);
    Tile<kHeadSize>& tile = shared_.streamed[slot][matrix];
    const int count = min(item.end_streamed - first, kTileKeys);
    const bool cleans = matrix == 0 && item.seen_by_all < first + kTileKeys;
    shared_.ring.sleep_until_empty(entry);
    load_keys(tile, cleans ? shared_.landed : shared_.ring.full(entry), item, matrix, first, count);
    const int first_spoiled = cleans ? clean_keys(tile, item, first, count) : INT_MAX;
    if (matrix != 0 || lane() != 0) return;
    TileNotes& notes = shared_.notes[slot];
    notes.first_key = first;
    notes.first_spoiled = first_spoiled;
    notes.needs_mask = cleans;
  }

  // Waits for the tile, and returns its first key that was not finite.
  SAMEBITS_DEVICE int clean_keys(Tile<kHeadSize>& tile, const WorkItem& item, int first,
                                 int count) {
    __syncwarp();
    if (cute::elect_one_sync()) shared_.landed.arrive();
    shared_.landed.wait(landings_++ % 2);
    NonFiniteValues<kHeadSize>& non_finite = shared_.non_finite;
    clean<T>(tile, non_finite, max(item.seen_by_all - first, 0), count);
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (!non_finite.any) return INT_MAX;
    int least = kTileKeys;
    for (int column = lane(); column < kHeadSize; column += 32) {
      least = min(least, static_cast<int>(non_finite.first_key[column]));
    }
    return first + __reduce_min_sync(~0U, least);
  }

  const Params& params_;
  const AttentionProblem& p_;
  Shared<kHeadSize>& shared_;
  unsigned landings_ = 0;
};

}  // namespace samebits::gpu::attention::backward
