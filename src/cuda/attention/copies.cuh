// Copies vectors to shared memory, eight threads to a row and 16 bytes to a thread.
#pragma once

#include "cuda/attention/tile.cuh"
#include "cuda/common/pack.cuh"
#include "cuda/common/warp.cuh"

namespace samebits::gpu::attention {

inline constexpr int kRowThreads = kPanelRowBytes / 16;

// start_copy, if it `happens`. A branch would keep it from mingling with the products.
SAMEBITS_DEVICE void start_copy_if(bool happens, const void* to, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::
          "r"(static_cast<std::uint32_t>(__cvta_generic_to_shared(to))),
      "l"(from), "r"(wanted ? 16 : 0), "r"(static_cast<int>(happens))
      : "memory");
}

SAMEBITS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most that many of this thread's commits are on their way.
template <int kPending>
SAMEBITS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Any stride and alignment, and NaNs for a vector that is null.
template <class T>
__device__ __noinline__ void copy_values(std::byte* to, const T* vector, int column,
                                         std::int64_t stride, int head_size) {
#pragma unroll 1
  for (int i = 0; i < Pack<T>::kSize; ++i) {
    reinterpret_cast<T*>(to)[i] = column >= head_size ? T{}
                                  : vector == nullptr ? arith::narrow<T>(NAN)
                                                      : vector[(column + i) * stride];
  }
}

// Whether cp.async can take it.
SAMEBITS_DEVICE bool is_direct(const void* vector, std::int64_t stride) {
  return stride == 1 && vector != nullptr && is_aligned(vector, 16);
}

// Starts this thread's share of one row of a tile. Columns past the head become zeros.
template <class T, int kHeadSize, int kRows>
SAMEBITS_DEVICE void copy_row(Tile<kHeadSize, kRows>& tile, int row, const T* vector,
                              std::int64_t stride, int head_size, bool is_direct) {
  const int chunk = threadIdx.x % kRowThreads;
#pragma unroll
  for (int panel = 0; panel < Tile<kHeadSize>::kPanels; ++panel) {
    std::byte* to = tile.chunk(row, chunk) + panel * Tile<kHeadSize, kRows>::kPanelBytes;
    const int column = panel * kPanelColumns + chunk * Pack<T>::kSize;
    if (is_direct) {
      start_copy(to, vector + column, column < head_size);
    } else {
      copy_values(to, vector, column, stride, head_size);
    }
  }
}

}  // namespace samebits::gpu::attention
