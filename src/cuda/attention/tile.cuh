// A tile of vectors in shared memory.
#pragma once

#include <cstddef>

#include "arith/pairs.cuh"
#include "cuda/attention/work.h"

namespace samebits::gpu::attention {

template <int kHeadSize, int kRows = kTileKeys>
struct alignas(1024) Tile {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kPanels = kHeadSize / kPanelColumns;

  std::byte bytes[kPanels * kPanelBytes];

  // A row's chunks have 16 bytes each.
  SAMEBITS_DEVICE std::byte* chunk(unsigned row, unsigned index) {
    return bytes + index / 8 * kPanelBytes + row * kPanelRowBytes + (index % 8 ^ row % 8) * 16;
  }
};

// Starts to copy 16 bytes to shared memory, or unless they are `wanted` to write zeros there.
SAMEBITS_DEVICE void start_copy(const void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(to))),
               "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
}

}  // namespace samebits::gpu::attention
