#include "comm/heap.h"

#include <algorithm>

#include "comm/exchange.h"
#include "core/fail.h"

namespace samebits {
namespace {

// A larger piece would leave the cache before its owner read it.
constexpr std::int64_t kLargestSlot = 128 << 10;

HeapLayout plan_layout(int most_channels, int world_size, std::int64_t heap_size) {
  const std::int64_t least = HeapLayout{1, kPieceAlignment}.block_bytes(world_size);
  if (heap_size < least) {
    fail("launch", "heap_size={} is too small for {} ranks; use at least {}", heap_size, world_size,
         least);
  }
  HeapLayout layout;
  layout.channels = static_cast<int>(std::min<std::int64_t>(most_channels, heap_size / least));
  const std::int64_t room = (heap_size - layout.flag_bytes()) / layout.channels / 2 / world_size;
  layout.slot_bytes = std::min(kLargestSlot, room - room % kPieceAlignment);
  return layout;
}

}  // namespace

LocalHeap::LocalHeap(Backend& backend, int world_size, std::int64_t heap_size)
    : layout_(plan_layout(backend.prepare_collectives(world_size), world_size, heap_size)) {
  const std::vector<std::byte> zeros(layout_.flag_bytes());
  const std::int64_t bytes = layout_.block_bytes(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    blocks_.emplace_back(backend.allocate(bytes), [&backend](void* at) { backend.release(at); });
    if (!blocks_.back()) {
      fail("launch", "out of memory for {} heaps of {} MiB; give a smaller heap_size", world_size,
           bytes >> 20);
    }
    backend.copy(blocks_.back().get(), zeros.data(), layout_.flag_bytes(), {});
    statuses_.emplace_back(backend.allocate_status(),
                           [&backend](int* status) { backend.release_status(status); });
  }
}

HeapHandle LocalHeap::handle(int rank, std::chrono::nanoseconds timeout) const {
  HeapHandle heap{.layout = layout_,
                  .rank = rank,
                  .world_size = static_cast<int>(blocks_.size()),
                  .timeout_ns = timeout.count(),
                  .status = statuses_[rank].get()};
  for (int peer = 0; peer < heap.world_size; ++peer) {
    heap.blocks[peer] = static_cast<std::byte*>(blocks_[peer].get());
  }
  return heap;
}

}  // namespace samebits
