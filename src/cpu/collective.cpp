// The exchange on the CPU: one thread, one channel.
#include "cpu/targets.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

#include "arith/tree.h"
#include "core/dispatch.h"
#include "core/float_environment.h"
#include "cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/collective.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace samebits::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void add_into(T* HWY_RESTRICT sums, const T* HWY_RESTRICT parts, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) sums[i] = arith::add(sums[i], parts[i]);
}

class ThreadTeam {
 public:
  explicit ThreadTeam(const HeapHandle& heap) : heap_(heap) {}

  static bool leads() { return true; }

  static void copy(std::byte* to, const std::byte* from, std::int64_t bytes, std::int64_t padded) {
    if (bytes > 0) std::memcpy(to, from, bytes);
    std::memset(to + bytes, 0, padded - bytes);
  }

  // The inboxes are this rank's until the round after next, so the tree runs in place.
  void reduce(std::byte* to, std::byte* inboxes, std::int64_t bytes, DType dtype) const {
    with_float(dtype, [&]<class T>(T) {
      T* parts[kMaxWorldSize] = {};
      for (int peer = 0; peer < heap_.world_size; ++peer) {
        parts[peer] = reinterpret_cast<T*>(inboxes + peer * heap_.layout.slot_bytes);
      }
      const T* sums = arith::tree(parts, heap_.world_size, [&](T* left, T* right) {
        add_into(left, right, bytes / std::int64_t{sizeof(T)});
        return left;
      });
      std::memcpy(to, sums, bytes);
    });
  }

  static void fill_with_nan(std::byte* to, std::int64_t bytes, DType dtype) {
    for (std::int64_t i = 0; i < bytes; ++i) to[i] = nan_byte(i, size_of(dtype));
  }

  bool meet(const Channel& channel, std::uint64_t round) const {
    for (int peer = 0; peer < heap_.world_size; ++peer) {
      std::atomic_ref(channel.flags(peer).arrived[heap_.rank])
          .store(round, std::memory_order_release);
    }
    const auto start = std::chrono::steady_clock::now();
    for (int peer = 0; peer < heap_.world_size; ++peer) {
      const std::atomic_ref flag(channel.flags(heap_.rank).arrived[peer]);
      while (flag.load(std::memory_order_acquire) < round) {
        const auto waited = std::chrono::steady_clock::now() - start;
        if (waited > std::chrono::nanoseconds(heap_.timeout_ns)) {
          std::atomic_ref(*heap_.status).store(late_status(peer));
          return false;
        }
        if (waited < std::chrono::milliseconds(1)) {
          std::this_thread::yield();
        } else {
          std::this_thread::sleep_for(std::chrono::microseconds(50));
        }
      }
    }
    return true;
  }

 private:
  const HeapHandle& heap_;
};

}  // namespace

void run_collective(const HeapHandle& heap, const Collective& call) {
  const FloatEnvironment environment;
  exchange(ThreadTeam(heap), heap, call, 0, 1);
}

}  // namespace samebits::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace samebits::cpu {

HWY_EXPORT(run_collective);

void collective(const HeapHandle& heap, const Collective& call) {
  HWY_DYNAMIC_DISPATCH(run_collective)(heap, call);
}

}  // namespace samebits::cpu
#endif
