// The exchange on the GPU: a thread block to each channel.
#include <cuda/atomic>
#include <cuda/ptx>

#include "arith/tree.h"
#include "core/dispatch.h"
#include "cuda/kernels.h"
#include "cuda/pack.cuh"

namespace samebits::gpu {
namespace {

constexpr int kThreads = 512;

// Peers may be on other GPUs, so flags have system scope.
template <class T>
using SystemAtomic = cuda::atomic_ref<T, cuda::thread_scope_system>;

class BlockTeam {
 public:
  SAMEBITS_DEVICE explicit BlockTeam(const HeapHandle& heap) : heap_(heap) {}

  SAMEBITS_DEVICE static bool leads() { return threadIdx.x == 0; }

  SAMEBITS_DEVICE static void copy(std::byte* to, const std::byte* from, int bytes, int padded) {
    const std::uintptr_t both =
        reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from);
    const int done = both % 16 == 0  ? copy_words<uint4>(to, from, bytes)
                     : both % 4 == 0 ? copy_words<std::uint32_t>(to, from, bytes)
                                     : 0;
    for (int i = done + threadIdx.x; i < padded; i += kThreads) {
      to[i] = i < bytes ? from[i] : std::byte{};
    }
  }

  SAMEBITS_DEVICE void reduce(std::byte* to, const std::byte* inboxes, int bytes,
                              DType dtype) const {
    with_float(dtype, [&](auto type) {
      using T = decltype(type);
      const int count = bytes / sizeof(T);
      for (int i = threadIdx.x * Pack<T>::kSize; i < count; i += kThreads * Pack<T>::kSize) {
        // Inboxes are aligned and a whole number of packs long. What lies past `count` is dropped.
        Pack<T> parts[kMaxWorldSize];
#pragma unroll
        for (int peer = 0; peer < kMaxWorldSize; ++peer) {
          if (peer >= heap_.world_size) break;
          parts[peer] =
              Pack<T>::load_aligned(inboxes + peer * heap_.layout.slot_bytes + i * sizeof(T));
        }
        const auto add = [](const Pack<T>& a, const Pack<T>& b) { return a + b; };
        arith::tree(parts, heap_.world_size, add).store(reinterpret_cast<T*>(to) + i, 1, count - i);
      }
    });
  }

  SAMEBITS_DEVICE static void fill_with_nan(std::byte* to, int bytes, DType dtype) {
    for (int i = threadIdx.x; i < bytes; i += kThreads) to[i] = nan_byte(i, size_of(dtype));
  }

  // Thread p speaks to peer p. The barrier before its release orders the whole block's writes ahead
  // of the flag, and the one after its acquire orders the whole block's reads behind the peer's.
  SAMEBITS_DEVICE bool meet(const Channel& channel, std::uint64_t round) const {
    __syncthreads();
    const int peer = threadIdx.x;
    bool arrived = true;
    if (peer < heap_.world_size) {
      SystemAtomic<std::uint64_t>(channel.flags(peer).arrived[heap_.rank])
          .store(round, cuda::memory_order_release);
      const SystemAtomic<std::uint64_t> flag(channel.flags(heap_.rank).arrived[peer]);
      const std::uint64_t deadline = cuda::ptx::get_sreg_globaltimer() + heap_.timeout_ns;
      while (arrived && flag.load(cuda::memory_order_acquire) < round) {
        arrived = cuda::ptx::get_sreg_globaltimer() < deadline;
      }
      if (!arrived) {
        SystemAtomic<int>(*heap_.status).store(late_status(peer), cuda::memory_order_relaxed);
      }
    }
    return __syncthreads_and(arrived) != 0;
  }

 private:
  // Returns the bytes copied.
  template <class Word>
  SAMEBITS_DEVICE static int copy_words(std::byte* to, const std::byte* from, int bytes) {
    constexpr int kInFlight = 8;
    const int count = bytes / sizeof(Word);
    for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
      Word words[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + i * kThreads;
        if (at < count) words[i] = reinterpret_cast<const Word*>(from)[at];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + i * kThreads;
        if (at < count) reinterpret_cast<Word*>(to)[at] = words[i];
      }
    }
    return count * sizeof(Word);
  }

  const HeapHandle& heap_;
};

__global__ void __launch_bounds__(kThreads)
    exchange_kernel(const __grid_constant__ HeapHandle heap,
                    const __grid_constant__ Collective call) {
  exchange(BlockTeam(heap), heap, call, blockIdx.x, gridDim.x);
}

}  // namespace

void load_collectives() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(exchange_kernel)),
        "launch");
}

void collective(const Gpu& gpu, const HeapHandle& heap, const Collective& call, Stream stream) {
  const std::int64_t wanted = ceil_div(call.part_bytes, kThreads * 16);
  launch_kernel(gpu, "collective",
                {.kernel = reinterpret_cast<const void*>(exchange_kernel),
                 .blocks = lesser(wanted, heap.layout.channels),
                 .threads = kThreads},
                stream, heap, call);
}

}  // namespace samebits::gpu
