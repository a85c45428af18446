// A thread block as a channel's team: see comm/channel.h and comm/exchange.h.
#pragma once

#include "arith/pairs.cuh"
#include "comm/exchange.h"
#include "cuda/rowwise/row_kernels.h"

namespace samebits::gpu {

// Thread p speaks to peer p. The barrier before its release orders the whole block's accesses ahead
// of the flag, and the one after its acquire orders them behind the peer's.
class BlockTeam {
 public:
  static constexpr int kEagerLooks = 32;
  // The status is across the bus.
  static constexpr std::int64_t kWatchNs = 200'000;

  // A kernel makes this before it touches memory.
  SAMEBITS_DEVICE explicit BlockTeam(const HeapHandle& heap) : world_size_(heap.world_size) {
#if __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
#endif
  }

  SAMEBITS_DEVICE static bool leads() { return threadIdx.x == 0; }

  // Once in a kernel.
  template <class Make>
  SAMEBITS_DEVICE static std::uint32_t from_leader(Make make) {
    __shared__ std::uint32_t made;
    if (leads()) made = make();
    __syncthreads();
    return made;
  }

  template <class Visit>
  SAMEBITS_DEVICE void for_each_peer(Visit visit) const {
    if (threadIdx.x < world_size_) visit(static_cast<int>(threadIdx.x));
  }

  SAMEBITS_DEVICE static void sync() { __syncthreads(); }
  SAMEBITS_DEVICE static bool all(bool condition) { return __syncthreads_and(condition) != 0; }
  SAMEBITS_DEVICE static void watch() {}
  SAMEBITS_DEVICE static void pause(std::int64_t waited_ns) {
    if (waited_ns > kWatchNs) __nanosleep(500);
  }

  // Any sooner, the next kernel could take the room that a peer on this GPU needs to arrive.
  SAMEBITS_DEVICE static void finish_meeting() {
#if __CUDA_ARCH__ >= 900
    cudaTriggerProgrammaticLaunchCompletion();
#endif
  }

  SAMEBITS_DEVICE static Inbound& inbound() {
    __shared__ Inbound shared;
    return shared;
  }

  // The warps take chunks of different copies, so that all peers' links are busy at once.
  template <class Which>
  SAMEBITS_DEVICE static void copy(int count, int longest, Which which) {
    const int items = count * ceil_div(longest, kChunkBytes);
#pragma unroll 1
    for (int item = threadIdx.x / kWarpSize; item < items; item += blockDim.x / kWarpSize) {
      const int chunk = item / count;
      const Copy whole = which(item - chunk * count);
      const int start = chunk * kChunkBytes;
      if (start >= whole.bytes) continue;
      copy_chunk(whole.to + start, whole.from + start, lesser(whole.bytes - start, kChunkBytes));
    }
  }

  SAMEBITS_DEVICE static void fill_with_nan(std::byte* to, int bytes, DType dtype) {
#pragma unroll 1
    for (int i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = nan_byte(i, dtype);
  }

 private:
  static constexpr int kInFlight = 8;
  static constexpr int kChunkBytes = kInFlight * kWarpSize * sizeof(uint4);

  // At most kInFlight words for each lane. What has been read makes way in L2 for the outboxes.
  template <class Word>
  SAMEBITS_DEVICE static void copy_words(Word* to, const Word* from, int count) {
    const int lane = threadIdx.x % kWarpSize;
    Word words[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (lane + i * kWarpSize < count) words[i] = __ldcs(from + lane + i * kWarpSize);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (lane + i * kWarpSize < count) to[lane + i * kWarpSize] = words[i];
    }
  }

  template <class Word>
  SAMEBITS_DEVICE static void copy_as(std::byte* to, const std::byte* from, int bytes) {
    const int count = bytes / static_cast<int>(sizeof(Word));
#pragma unroll 1
    for (int first = 0; first < count; first += kInFlight * kWarpSize) {
      copy_words(reinterpret_cast<Word*>(to) + first, reinterpret_cast<const Word*>(from) + first,
                 count - first);
    }
  }

  __device__ __noinline__ static void copy_unaligned(std::byte* to, const std::byte* from,
                                                     int bytes, int all_bits) {
    if (all_bits % 4 == 0) return copy_as<std::uint32_t>(to, from, bytes);
    if (all_bits % 2 == 0) return copy_as<std::uint16_t>(to, from, bytes);
    copy_as<std::uint8_t>(to, from, bytes);
  }

  SAMEBITS_DEVICE static void copy_chunk(std::byte* to, const std::byte* from, int bytes) {
    const int all_bits =
        (reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | bytes) %
        16;
    if (all_bits != 0) return copy_unaligned(to, from, bytes, all_bits);
    copy_words(reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4*>(from), bytes / 16);
  }

  int world_size_;
};

}  // namespace samebits::gpu
