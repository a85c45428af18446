// The warps that feed the consumers: one finds work items, one loads the held tile, and two load a
// matrix each of the tiles that stream.
#pragma once

#include "cuda/sm90/attention/backward/shared.cuh"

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
      const WorkItem item = WorkItem::take<kSide>(params_);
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
      for (int tile = 0; tile < tiles_of(item); ++tile, ++entry) {
        // The next item is asked for only just in time, or it could be kept from an idle block.
        if (tile == max(tiles_of(item) - 2, 0)) shared_.item_ring.release(number);
        const int first = item.first_streamed(kSide, kTileKeys) + tile * kTileKeys;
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
  // Keys that nothing sees still take their turns, and get zeros from one tile that is all hidden.
  SAMEBITS_DEVICE static int tiles_of(const WorkItem& item) {
    return item.is_last() ? 0 : max(item.tiles(kSide, kTileKeys), 1);
  }

  SAMEBITS_DEVICE WorkItem take_item(unsigned number) {
    shared_.item_ring.sleep_until_full(number);
    const WorkItem item = shared_.item;
    __syncwarp();
    return item;
  }

  SAMEBITS_DEVICE void note(TileNotes& notes, int index, const WorkItem& item,
                            const QueryRow& row) const {
    notes.offsets[index] = row.offset;
    notes.means[index] = row.mean;
    notes.seen[index] = p_.span(item.sequence, row.seen);
  }

  SAMEBITS_DEVICE void assign(Assignment& assignment, const WorkItem& item) const {
    if (lane() == 0) {
      assignment.tiles = tiles_of(item);
      assignment.notes.first_key = item.first_held;
    }
#pragma unroll 1
    for (int i = lane(); i < kBlockRows; i += 32) {
      if (kSide == kQueries && item.held.has(i)) {
        note(assignment.notes, i, item, item.row(params_, item.first_held + i));
      }
      assignment.destinations[i] = destination<T, kSide>(params_, item, i);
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

  // Rows that are not `present` may hold anything.
  SAMEBITS_DEVICE void load_keys(Tile<kHeadSize>& tile, FullBarrier& barrier, const WorkItem& item,
                                 int matrix, int first, KeySpan present) const {
    const KeyMaps& maps = params_.maps;
    const Runs runs(maps, p_, item.sequence, item.head, first, present);
    if (runs.exist()) return runs.copy(tile, matrix == 0 ? maps.k : maps.v, barrier, false);
    gather_keys<T>(tile, p_, matrix == 0 ? p_.k : p_.v, item.sequence, item.head, first, present);
    asm volatile("cp.async.wait_all;" ::: "memory");
    cutlass::arch::fence_view_async_shared();  // wgmma does not read as these threads wrote
  }

  SAMEBITS_DEVICE void stream_queries(unsigned entry, const WorkItem& item, int matrix, int first) {
    QueryRow rows[kRowsPerLane] = {};
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int index = first + 32 * i + lane();
      if (matrix == 0 && index < item.streamed.end) rows[i] = item.row(params_, index);
    }
    const unsigned slot = shared_.ring.slot(entry);
    shared_.ring.sleep_until_empty(entry);
    load_queries(shared_.streamed[slot][matrix], shared_.ring.full(entry), item, matrix, first);
    if (matrix != 0) return;
    bool hides = false;
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      note(shared_.notes[slot], 32 * i + lane(), item, rows[i]);
      hides |= !p_.span(item.sequence, rows[i].seen)
                    .covers({item.first_held, item.first_held + item.held.end});
    }
    hides = __any_sync(~0U, hides);
    if (lane() == 0) shared_.notes[slot].needs_mask = hides;
  }

  // A score's gradient of 0 would not keep an infinity in k from a query, so k is cleaned as the
  // forward pass cleans v.
  SAMEBITS_DEVICE void stream_keys(unsigned entry, const WorkItem& item, int matrix, int first) {
    const unsigned slot = shared_.ring.slot(entry);
    Tile<kHeadSize>& tile = shared_.streamed[slot][matrix];
    TileNotes& notes = shared_.notes[slot];
    const KeySpan present = item.streamed.within(first, kTileKeys);
    const KeySpan seen_by_all = item.seen_by_all.within(first, kTileKeys);
    const bool cleans = matrix == 0 && seen_by_all.size() < kTileKeys;
    shared_.ring.sleep_until_empty(entry);
    load_keys(tile, cleans ? shared_.landed : shared_.ring.full(entry), item, matrix, first,
              present);
    if (cleans) {
      __syncwarp();
      if (cute::elect_one_sync()) shared_.landed.arrive();
      shared_.landed.wait(landings_++ % 2);
      clean<T>(tile, notes.spoiled, present, seen_by_all);
      cutlass::arch::fence_view_async_shared();
    }
    if (matrix != 0 || lane() != 0) return;
    notes.first_key = first;
    notes.needs_mask = cleans;
  }

  const Params& params_;
  const AttentionProblem& p_;
  Shared<kHeadSize>& shared_;
  unsigned landings_ = 0;
};

}  // namespace samebits::gpu::attention::backward
